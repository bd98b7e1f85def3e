"""The fields of other servers' generating routes that Tokenline does not implement, by kind.

Those that are only another name for one of Tokenline's are in near_miss.py.
"""

from typing import Any

# For other systems. The native routes take these too.
NOTES = frozenset({"metadata", "prompt_cache_key", "safety_identifier", "service_tier", "store", "user"})

HINTS = NOTES | {
    # OpenAI
    "prediction",
    "prompt_cache_options",
    "prompt_cache_retention",
    "verbosity",
    # vLLM. Those about media or routed experts qualify fields that are refused.
    "guided_decoding_backend",
    "media_io_kwargs",
    "mm_payload",
    "mm_processor_kwargs",
    "request_id",
    "return_mm_kwargs",
    "routed_experts_prompt_start",
    "session_id",
    "spaces_between_special_tokens",
    "stream_interval",
    # llama.cpp
    "cache_prompt",
    "id_slot",
    "reasoning_format",
    "timings_per_token",
}

# These change the result, and are refused at any value but those that ask for nothing.
NO_OP_VALUES: dict[str, tuple[Any, ...]] = {
    # OpenAI
    "audio": (),
    "echo": (False,),
    "function_call": ("none",),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "suffix": ("",),
    "web_search_options": (),
    # vLLM
    "add_special_tokens": (),
    "allowed_token_ids": (),
    # It asks for an isolation that only API keys give here.
    "cache_salt": (),
    "ec_transfer_params": ({},),
    "guided_whitespace_pattern": (),
    "include_reasoning": (True,),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "prompt_embeds": (),
    "repetition_detection": (),
    "return_prompt_text": (False,),
    "return_token_offsets": (False,),
    "return_tokens_as_token_ids": (False,),
    "structural_tag": (),
    "thinking_token_budget": (-1,),
    "truncation_side": ("left",),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    # llama.cpp, SGLang and others
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "enable_thinking": (),
    "grammar": ("",),
    "lora": ([],),
    "lora_path": (),
    "mirostat": (0,),
    "mirostat_mode": (0,),
    "n_probs": (0,),
    "no_repeat_ngram_size": (0,),
    "no_stop_trim": (False,),
    "reasoning": ({},),
    "repeat_last_n": (-1,),
    "repeat_penalty": (1,),
    "samplers": (),
    "stop_regex": (),
    "tfs_z": (1,),
    "thinking": (),
    "top_a": (0,),
    "top_n_sigma": (-1,),
    "xtc_probability": (0,),
}
