"""Finds how a checkpoint was quantized, from its small files alone."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from gpu_workers.weights.quantized import auto_round, awq, compressed_tensors, fp4, fp8, gptq, modelopt
from gpu_workers.weights.quantized.config import QuantizationConfig, ReadWeight
from tokenline.runtime.model_files import ModelFiles

# Each checks the settings. It gives None if they leave the weights as they were.
METHODS: dict[str, Callable[[QuantizationConfig], ReadWeight | None]] = {
    "awq": awq.reader,
    "gptq": gptq.reader,
    "auto-round": auto_round.reader,
    "compressed-tensors": compressed_tensors.reader,
    "fp8": fp8.reader,
    "fbgemm_fp8": fp8.fbgemm_reader,
    "mxfp8": fp8.mx_reader,
    "mxfp4": fp4.gpt_oss_reader,
    "modelopt": modelopt.reader,
}
_SYNONYMS = {
    # These choose a kernel of vLLM's, which repacks the usual layout as it loads.
    "awq_marlin": "awq",
    "gptq_marlin": "gptq",
    "intel/auto-round": "auto-round",
    "auto_round": "auto-round",
    "compressed_tensors": "compressed-tensors",
    "sparseml": "compressed-tensors",
    "modelopt_fp4": "modelopt",
    "modelopt_fp8": "modelopt",
}
_METHOD_OF_FILE = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


@dataclass(frozen=True)
class Quantization:
    method: str
    read: ReadWeight

    @property
    def has_only_linears(self) -> bool:
        """ModelOpt turns GPT-2's transposed layers into linear ones, even those that it leaves as floats."""
        return self.method == "modelopt"


def find_quantization(files: ModelFiles) -> Quantization | None:
    """Raises a StartupError for a method or a setting that is not supported."""
    sources = _sources(files)
    if not sources:
        return None
    # config.json comes first, as in Transformers. Other files of the same method add what it lacks.
    first_config = sources[0][0]
    method = next((method for _, method in sources if method), None)
    if method not in METHODS:
        if method is None:
            raise first_config.invalid("quant_method", "is missing")
        named_in = next(config for config, its_method in sources if its_method == method)
        raise named_in.unsupported("quant_method", f"Tokenline reads {', '.join(METHODS)}")
    configs = [config for config, its_method in sources if its_method in (method, None)]
    read = METHODS[method](reduce(QuantizationConfig.over, configs))
    return Quantization(method, read) if read else None


def _sources(files: ModelFiles) -> list[tuple[QuantizationConfig, str | None]]:
    """The settings in each place that has some, with the method that they name."""
    model = QuantizationConfig(files.config, "config.json")
    if model.get("quantization") and model.section("quantization").get("group_size"):
        raise model.unsupported("quantization", "Tokenline does not read MLX's formats")
    places: list[tuple[QuantizationConfig, str | None]] = [
        (outer.section(key), None)
        for key in ("quantization_config", "compression_config")
        for outer in (model, model.section("text_config"))
        if outer.get(key) is not None
    ]
    for name, method in _METHOD_OF_FILE.items():
        if values := files.read_json(name):
            places.append((QuantizationConfig(values, name), method))
    sources = []
    for config, default_method in places:
        if config.get("quantization") is not None:
            # ModelOpt's own file has its settings one level down.
            config = config.section("quantization").over(config)
        sources.append((config, _method(config) or default_method))
    return sources


def _method(config: QuantizationConfig) -> str | None:
    if (method := config.get("quant_method")) is not None:
        return _SYNONYMS.get(str(method).lower(), str(method).lower())
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        key = "load_in_4bit" if config.get("load_in_4bit") else "load_in_8bit"
        raise config.unsupported(key, "Tokenline does not read bitsandbytes")
    if config.get("quant_algo") is not None:
        return "modelopt"
    return "compressed-tensors" if config.get("config_groups") or config.get("sparsity_config") else None
