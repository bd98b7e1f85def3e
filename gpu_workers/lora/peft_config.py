"""An adapter's adapter_config.json. A key that may change results and is not understood is refused."""

import json
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import regex

from tokenline.errors import ModelLoadFailed

# Unlike `re`, `regex` can give up on a pattern, and lets the step loop run while it matches.
_MATCH_SECONDS = 1.0
_MAX_PATTERN_LENGTH = 1 << 16
_READ = (
    "alpha_pattern",
    "bias",
    "ensure_weight_tying",
    "exclude_modules",
    "init_lora_weights",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "peft_type",
    "r",
    "rank_pattern",
    "target_modules",
    "task_type",
    "use_rslora",
)
# They describe the adapter, act only in training, or only beside a key that is refused.
_WITHOUT_EFFECT = (
    "astra_config",
    "auto_mapping",
    "base_model_name_or_path",
    "corda_config",
    "eva_config",
    # A and B have the same shapes either way.
    "fan_in_fan_out",
    "inference_mode",
    "loftq_config",
    "lora_dropout",
    "lora_ga_config",
    "megatron_core",
    "merge_weights",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "velora_config",
)
_NOT_IMPLEMENTED = {
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "layer_replication": "repeated layers",
    "lora_bias": "a bias on B",
    "megatron_config": "Megatron's layers",
    "modules_to_save": "fully trained modules",
    "monteclora_config": "MonteCLoRA",
    "target_parameters": "LoRA on bare parameters, such as routed experts",
    "trainable_token_indices": "trained token embeddings",
    "use_bdlora": "block-diagonal LoRA",
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
}
# The others, such as PiSSA, OLoRA, CorDA and LoftQ, also change the base model's weights.
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")


class PeftConfig:
    """Modules are named as in the adapter's file, less `base_model.model.`. The rules are PEFT's."""

    def __init__(self, values: dict[str, Any]) -> None:
        _refuse_unsupported(values)
        self._values = values
        self._compile = cache(_compile)
        self._rank = self._read("r", 8, _is_rank, "a whole number above 0")
        self._alpha = self._read("lora_alpha", 8, _is_number, "a number")
        self._ranks = self._read("rank_pattern", {}, _is_map_of(_is_rank), "an object of ranks")
        self._alphas = self._read("alpha_pattern", {}, _is_map_of(_is_number), "an object of numbers")
        self._use_rslora = self._read("use_rslora", False, _is_a(bool), "true or false")
        names, expected = _is_one_or_list_of(str), "a string or a list of them"
        self._targets = self._read("target_modules", "all-linear", names, expected)
        self._excluded = self._read("exclude_modules", [], names, expected)
        self._layer_lists = _as_list(self._read("layers_pattern", [], names, expected) or [])
        self._layers = _as_list(self._read("layers_to_transform", [], _is_one_or_list_of(int), "indices"))
        self.ties_weights = bool(values.get("ensure_weight_tying"))

    def rank_of(self, module: str) -> int:
        return int(self._by_pattern(self._ranks, module, self._rank))

    def scale_of(self, module: str) -> float:
        rank, alpha = self.rank_of(module), self._by_pattern(self._alphas, module, self._alpha)
        return alpha / (math.sqrt(rank) if self._use_rslora else rank)

    def targets(self, module: str) -> bool:
        if self._excluded and self._is_among(self._excluded, module):
            return False
        if isinstance(self._targets, str):
            return self._targets.lower() == "all-linear" or self._is_among(self._targets, module)
        if module in self._targets:
            return True
        return self._is_among(self._targets, module) and (not self._layers or self._is_in_layers(module))

    def _is_among(self, names: str | list[str], module: str) -> bool:
        if isinstance(names, str):
            return bool(self._match(names, module, whole=True))
        return module in names or module.endswith(tuple(f".{name}" for name in names))

    def _is_in_layers(self, module: str) -> bool:
        prefixes = [rf"(?:^|.*?\.){name}" for name in self._layer_lists] or [r".*?\.[^.]*"]
        for prefix in prefixes:
            if match := self._match(rf"{prefix}\.(?P<idx>\d+)\.", module):
                return match["idx"] is not None and int(match["idx"]) in self._layers
        return False

    def _by_pattern(self, values: dict[str, float], module: str, default: float) -> float:
        """The first key that matches the end of the name, from a dot on."""
        matching = (key for key in values if self._match(rf"(.*\.)?({key})$", module))
        return values.get(next(matching, module), default)

    def _match(self, pattern: str, module: str, whole: bool = False) -> Any:
        compiled = self._compile(pattern)
        match = compiled.fullmatch if whole else compiled.match
        try:
            return match(module, concurrent=True, timeout=_MATCH_SECONDS)
        except TimeoutError:
            raise ModelLoadFailed(f"the pattern {_quoted(pattern)} takes too long to match.") from None

    def _read(self, key: str, default: Any, is_valid: Callable[[Any], bool], expected: str) -> Any:
        value = self._values.get(key)
        if value is not None and not is_valid(value):
            raise ModelLoadFailed(f"`{key}` must be {expected}, not {_quoted(value)}.")
        return default if value is None else value


def _refuse_unsupported(values: dict[str, Any]) -> None:
    if values.get("peft_type") != "LORA":
        raise ModelLoadFailed(f"its `peft_type` is {_quoted(values.get('peft_type'))}, and only LORA runs.")
    if values.get("task_type") not in (None, "CAUSAL_LM"):
        raise ModelLoadFailed(f"its `task_type` is {_quoted(values['task_type'])}, and only CAUSAL_LM runs.")
    if values.get("bias") not in (None, "none"):
        raise ModelLoadFailed(f"its `bias` is {_quoted(values['bias'])}: trained biases are not supported.")
    init = values.get("init_lora_weights")
    if (init.lower() if isinstance(init, str) else init) not in _PLAIN_INITS:
        raise ModelLoadFailed(
            f"its `init_lora_weights` is {_quoted(init)}, which may need a changed base model. "
            "PEFT converts some to plain LoRA, with `path_initial_model_for_weight_conversion`."
        )
    for key, value in values.items():
        # PEFT writes every option that it has, and a new one is off by default.
        is_off = value is None or value is False or value in ([], {})
        if is_off or key in _READ or key in _WITHOUT_EFFECT:
            continue
        if key in _NOT_IMPLEMENTED:
            raise ModelLoadFailed(f"it sets `{key}`: there is no support for {_NOT_IMPLEMENTED[key]}.")
        raise ModelLoadFailed(f"it sets `{key[:64]}`, which is not known here and may change the results.")


def _compile(pattern: str) -> Any:
    # The compiler writes counted repeats out in full.
    counts = [int(count) + 1 for count in regex.findall(r"\{(\d{1,18})", pattern)]
    if len(pattern) > _MAX_PATTERN_LENGTH or math.prod(counts) > _MAX_PATTERN_LENGTH:
        raise ModelLoadFailed(f"the pattern {_quoted(pattern)} is too large.")
    try:
        return regex.compile(pattern, cache_pattern=False)
    except (regex.error, RecursionError) as error:
        raise ModelLoadFailed(f"the pattern {_quoted(pattern)} is not valid: {error}.") from None


def _quoted(value: object) -> str:
    return json.dumps(value)[:100]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_rank(value: Any) -> bool:
    return type(value) is int and 0 < value < 1 << 31


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def _is_a(kind: type) -> Callable[[Any], bool]:
    return lambda value: type(value) is kind


def _is_one_or_list_of(kind: type) -> Callable[[Any], bool]:
    return lambda value: all(map(_is_a(kind), _as_list(value)))


def _is_map_of(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(is_valid, value.values()))
