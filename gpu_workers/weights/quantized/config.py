"""The settings with which a checkpoint was quantized. Errors name the key and its file."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gpu_workers.layers.grouped_weight import MIN_GROUP_SIZE, GroupedWeight
from gpu_workers.weights.stored_weight import StoredWeight
from gpu_workers.weights.tensor_files import without_outer_modules
from tokenline.errors import StartupError

ReadWeight = Callable[[StoredWeight], GroupedWeight]

# A config has the names that modules had in memory, which the file's need not be.
_LANGUAGE_MODELS = ("model.", "model.language_model.", "language_model.model.", "language_model.", "")


@dataclass(frozen=True)
class QuantizationConfig:
    values: Mapping[str, Any]
    file: str
    # What goes before a key in messages.
    path: str = ""
    # Has the keys that this one lacks.
    defaults: "QuantizationConfig | None" = field(default=None, repr=False)

    def get(self, key: str, default: Any = None) -> Any:
        """Null counts as absent."""
        value = self._owner(key).values.get(key)
        return default if value is None else value

    def first_key(self, *synonyms: str) -> str:
        """The first that is present, or else the first."""
        return next((key for key in synonyms if self.get(key) is not None), synonyms[0])

    def section(self, key: str) -> "QuantizationConfig":
        """An object inside it, or an empty one."""
        values, owner = self.get(key, {}), self._owner(key)
        if not isinstance(values, dict):
            raise self.invalid(key, "must be an object")
        return QuantizationConfig(values, owner.file, f"{owner.path}{key}.")

    def sections(self, key: str) -> dict[str, "QuantizationConfig"]:
        outer = self.section(key)
        return {name: outer.section(name) for name in outer.values}

    def over(self, defaults: "QuantizationConfig") -> "QuantizationConfig":
        return replace(self, defaults=self.defaults.over(defaults) if self.defaults else defaults)

    def choice(self, key: str, *supported: Any, default: Any = None) -> Any:
        """The one of `supported` that it is, whatever its case."""
        value = self.get(key, default)
        if value is None:
            raise self.invalid(key, "is missing")
        for option in supported:
            if str(option).lower() == str(value).lower():
                return option
        raise self.unsupported(key, f"Tokenline reads {', '.join(map(str, supported))}")

    def refuse(self, key: str, feature: str) -> None:
        if self.get(key):
            raise self.unsupported(key, f"Tokenline does not implement {feature}")

    def group_size(self, key: str, default: int | None = None) -> int | None:
        """None when each output has one scale."""
        size = self.get(key, default)
        if size is None:
            raise self.invalid(key, "is missing")
        if size != -1 and not _is_group_size(size):
            raise self.unsupported(key, f"A group must be a multiple of {MIN_GROUP_SIZE} inputs, or -1")
        return None if size == -1 else int(size)

    def block_size(self, key: str) -> tuple[int, int]:
        """Outputs and inputs."""
        size = self.get(key)
        if isinstance(size, str) and re.fullmatch(r"\d+x\d+", size):
            size = list(map(int, size.split("x")))
        match size:
            case [int(outputs), int(inputs)] if outputs > 0 and _is_group_size(inputs):
                return outputs, inputs
        raise self.unsupported(key, f"A block must be some outputs by a multiple of {MIN_GROUP_SIZE} inputs")

    def pattern(self, key: str, expression: str) -> re.Pattern[str]:
        try:
            return re.compile(expression)
        except re.error as error:
            raise self.invalid(key, f"has {expression!r}, which is no regular expression: {error}") from error

    def unsupported(self, key: str, reason: str) -> StartupError:
        return self.invalid(key, f"is {self.get(key)!r:.80}, which is not supported. {reason}")

    def invalid(self, key: str, problem: str) -> StartupError:
        owner = self._owner(key)
        return StartupError(f"`{owner.path}{key}` in the model's {owner.file} {problem}.")

    def _owner(self, key: str) -> "QuantizationConfig":
        if self.values.get(key) is None and self.defaults and self.defaults.get(key) is not None:
            return self.defaults._owner(key)
        return self


def module_names(stored: StoredWeight) -> list[str]:
    """What a config may call it; first as the file does."""
    inner_names = without_outer_modules(stored.full_name), stored.module
    names = [stored.full_name, *(outer + inner for inner in inner_names for outer in _LANGUAGE_MODELS)]
    return list(dict.fromkeys(names))


def _is_group_size(size: object) -> bool:
    return isinstance(size, int) and size > 0 and size % MIN_GROUP_SIZE == 0
