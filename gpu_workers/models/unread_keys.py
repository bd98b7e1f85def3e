"""Deals with the keys of a config that its family did not read."""

import logging
import re

from gpu_workers.models.config import Config, NeedsFallback

logger = logging.getLogger(__name__)

_CHANGES_NO_RESULT = re.compile(
    "|".join(
        [
            # What saved the model, and how Transformers is to run it.
            r"_.*|.*_version|architectures|auto_map|model_type|(torch_)?dtype|transformers\.js_config|unsloth_.*",
            r"use_cache|cache_implementation|return_dict|chunk_size_feed_forward|pretraining_tp",
            r"output_(attentions|hidden_states|router_logits|past)|name_or_path|base_model_.*_plan",
            # The tokenizer's concern.
            r".*_token_id|tokenizer_class|task_specific_params",
            # For training, or for other heads.
            r".*dropout|.*_pdrop|initializer_range|router_(aux_loss_coef|jitter_noise)|gradient_checkpointing",
            r"id2label|label2id|num_labels|problem_type|summary_.*|is_encoder_decoder",
            # Every bias that the checkpoint has is loaded.
            r"(attention|mlp|qkv|lm_head)_bias",
            # SmolLM2's training code left these.
            r"is_llama_config|rope_interleaved",
        ]
    )
)


def check_unread_keys(config: Config, family: str) -> None:
    """A key that Transformers knows may change results, so it runs there. It ignores any other, as we do."""
    unread = {
        path: value
        for path, value in config.unread().items()
        if not _CHANGES_NO_RESULT.fullmatch(path.removeprefix("text_config."))
    }
    if not unread:
        return
    # Importing Transformers takes seconds, so only this path does.
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    config_class = CONFIG_MAPPING[family] if family in CONFIG_MAPPING else PreTrainedConfig  # noqa: SIM401
    for path, value in unread.items():
        key = path.removeprefix("text_config.")
        # Another name for a key must agree with that key.
        name = config_class.attribute_map.get(key, key)
        is_own_key = hasattr(config_class, name) and not hasattr(PreTrainedConfig, name)
        if is_own_key or name == "per_layer_config":
            default = getattr(config_class, name) if is_own_key else {}
            if value != (default if name == key else config.get(name, default)):
                raise NeedsFallback(path, value)
    logger.warning("These keys of config.json have no effect on a %s model: %s.", family, ", ".join(unread))
