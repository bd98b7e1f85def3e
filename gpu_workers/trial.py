"""What new weights must show before they take the place of those that serve."""

from gpu_workers.engine.engine import Engine
from tokenline.errors import NotEnoughMemory, StartupError
from tokenline.protocol.models import Launch
from tokenline.protocol.request import Job, SamplingParams
from tokenline.runtime.settings import Settings

# A cache keeps the size that it starts with, so a very small one is not worth having beside the old version.
_MIN_CACHE_TOKENS = 8192
_PROMPT_TOKENS = 8


def try_out(engine: Engine, launch: Launch, settings: Settings, vocab_size: int, shares_gpu: bool) -> None:
    config = engine.scheduler.config
    is_crowded = (launch.other_weight_bytes or shares_gpu) and settings.kv_cache_tokens is None
    if is_crowded and config.max_sequence_tokens < min(config.max_model_len, _MIN_CACHE_TOKENS):
        raise NotEnoughMemory(
            f"Beside the other workers, {settings.model} has room for only {config.max_sequence_tokens} "
            "tokens of KV cache. Give `kv_cache_tokens` if that is enough."
        )
    length = min(_PROMPT_TOKENS, config.max_sequence_tokens - 1)
    prompt = tuple(vocab_size * index // _PROMPT_TOKENS for index in range(length))
    engine.add("trial", Job((prompt,), (1,), SamplingParams(temperature=0), tenant="trial"))
    while engine.attempts:
        if engine.step().failures:
            raise StartupError(
                f"{settings.model} gives logits that are not finite, so its weights are damaged."
            )
    engine.progress.clear()
