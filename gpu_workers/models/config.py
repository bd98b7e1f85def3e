"""A model's config.json, which remembers the keys that have been read, so that none is passed over."""

from collections.abc import Iterable, Mapping
from typing import Any

from gpu_workers.layers.operations import Activation
from tokenline.errors import StartupError

_REQUIRED: Any = object()


class NeedsFallback(Exception):
    """The config asks for something that the kernels lack, so the model runs on Transformers' modules."""

    def __init__(self, key: str, value: object) -> None:
        super().__init__(f"Tokenline has no kernels of its own for `{key}`: {value!r:.80} in config.json.")


class Config:
    def __init__(self, values: Mapping[str, Any], path: str = "") -> None:
        # What goes before a key in messages.
        self._path = path
        self._values = values
        self._defaults: dict[str, Any] = {}
        self._keys_read: set[str] = set()
        self._sections: dict[str, Config] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __getitem__(self, key: str) -> Any:
        return self.get(key, _REQUIRED)

    def keys(self) -> list[str]:
        return list(self._values)

    def set_defaults(self, **defaults: Any) -> None:
        """What Transformers takes for keys that the file lacks. The first default that a key gets holds."""
        self._defaults = defaults | self._defaults

    def has_default(self, key: str) -> bool:
        return key in self._defaults

    def get(self, key: str, default: Any = None) -> Any:
        self._keys_read.add(key)
        value = self._values.get(key, self._defaults.get(key, default))
        if default is _REQUIRED and value in (_REQUIRED, None):
            raise StartupError(f"The model's config.json lacks `{self._path}{key}`.")
        return value

    def section(self, key: str) -> "Config":
        """An object inside it, or an empty one."""
        if key not in self._sections:
            values = self.get(key) or {}
            if not isinstance(values, dict):
                raise self.invalid(key, "must be an object")
            self._sections[key] = Config(values, f"{self._path}{key}.")
        return self._sections[key]

    def ignore(self, *keys: str) -> None:
        """For keys that are known to change no result."""
        self._keys_read.update(keys)

    def require(self, key: str, *supported: Any) -> None:
        """For a feature that the kernels lack. A key that is absent or null has it off."""
        if self.get(key) not in (None, *supported):
            raise self.unsupported(key)

    def unsupported(self, key: str) -> NeedsFallback:
        return NeedsFallback(self._path + key, self.get(key))

    def invalid(self, key: str, problem: str) -> StartupError:
        return StartupError(f"`{self._path}{key}` in the model's config.json {problem}.")

    def unread(self) -> dict[str, Any]:
        """By their whole paths. Keys whose value is null are left out."""
        unread = {
            f"{self._path}{key}": value
            for key, value in self._values.items()
            if key not in self._keys_read and value is not None
        }
        for section in self._sections.values():
            unread |= section.unread()
        return unread

    def activation(self, key: str, default: str) -> Activation:
        name = self.get(key, default)
        if name in ("silu", "swish"):
            return "silu"
        if name in ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"):
            return "gelu_tanh"
        raise self.unsupported(key)

    def layer_types(self, default: Iterable[str], known: tuple[str, ...]) -> list[str]:
        layer_types = list(self.get("layer_types") or default)
        if len(layer_types) != self["num_hidden_layers"]:
            raise self.invalid("layer_types", f"has {len(layer_types)} entries, not one for each layer")
        for index, layer_type in enumerate(layer_types):
            if layer_type not in known:
                raise NeedsFallback(f"{self._path}layer_types[{index}]", layer_type)
        return layer_types

    def sliding_layers(self, default: Iterable[bool]) -> list[bool]:
        """For each layer, whether it has a sliding window."""
        known = full, sliding = "full_attention", "sliding_attention"
        layer_types = self.layer_types((sliding if slides else full for slides in default), known)
        return [layer_type == sliding for layer_type in layer_types]
