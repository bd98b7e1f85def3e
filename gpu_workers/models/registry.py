"""Which family a config.json belongs to."""

from collections.abc import Callable

from gpu_workers.models import gpt2, gptj, llama, mistral, qwen
from gpu_workers.models.architecture import Architecture, Config, NeedsFallback
from tokenline.errors import StartupError

FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "llama": llama.describe,
    "mistral": mistral.describe,
    "qwen2": qwen.describe_qwen2,
    "qwen3": qwen.describe_qwen3,
    "gpt2": gpt2.describe,
    "gptj": gptj.describe,
}


def describe(config: Config) -> Architecture:
    family = config.get("model_type")
    if "quantization_config" in config:
        raise StartupError("Quantized checkpoints are not supported; use the model's original weights.")
    if family not in FAMILIES:
        raise NeedsFallback(f"the architecture {family}")
    try:
        return FAMILIES[family](config)
    except KeyError as error:
        raise StartupError(f"The model's config.json lacks {error}.") from error
