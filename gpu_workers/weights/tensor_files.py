"""The tensors in a checkpoint's safetensors or pickles, mapped so that only what is sliced is read."""

import pickle
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from tokenline.errors import StartupError

# A checkpoint may have been saved with or without its outer modules.
_OUTER_MODULES = ("model.", "language_model.", "model.", "transformer.")
# Pages that stay mapped count as resident, so pickles are mapped anew after this much has been read.
_MAX_MAPPED_BYTES = 256 << 20
# Safetensors too, after this much for each tensor: opening one parses its whole header, which for
# quantized experts may list 100,000 tensors.
_MAPPED_BYTES_PER_TENSOR = 4 << 10


class TensorFiles:
    def __init__(self, paths: list[Path], renames: Mapping[str, str]) -> None:
        """`renames` turns parts of names into those that the family asks for."""
        # Each tensor's file, and its full name there.
        self._locations: dict[str, tuple[Path, str]] = {}
        self._pickles, self._safetensors = _Pickles(), _Safetensors()
        for path in paths:
            file = self._pickles.tensors(path) if _is_pickle(path) else self._safetensors.file(path)
            for full_name in file.keys():  # noqa: SIM118
                name = without_outer_modules(full_name)
                for old, new in renames.items():
                    name = name.replace(old, new)
                self._locations[name] = (path, full_name)
        self._attributes: dict[str, list[str]] = defaultdict(list)
        for name in self._locations:
            self._attributes[name.rpartition(".")[0]].append(name)

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def names(self) -> list[str]:
        return list(self._locations)

    def names_in(self, module: str) -> list[str]:
        """Without those of the modules inside it."""
        return self._attributes.get(module, [])

    def full_name(self, name: str) -> str:
        return self._locations[name][1]

    def tensor(self, name: str) -> torch.Tensor:
        if name not in self._locations:
            raise StartupError(f"The checkpoint has no tensor {name}.")
        path, full_name = self._locations[name]
        if _is_pickle(path):
            return self._pickles.tensors(path)[full_name]
        try:
            tensor: torch.Tensor = self._safetensors.file(path).get_tensor(full_name)
        except (RuntimeError, SafetensorError) as error:
            raise StartupError(f"Cannot read {full_name} in {path}: {error}") from error
        return tensor

    def count_read(self, num_bytes: int) -> None:
        self._pickles.count_read(num_bytes)
        self._safetensors.count_read(num_bytes, limit=_MAPPED_BYTES_PER_TENSOR * len(self._locations))


def without_outer_modules(name: str) -> str:
    for prefix in _OUTER_MODULES:
        name = name.removeprefix(prefix)
    return name


class _Safetensors:
    def __init__(self) -> None:
        self._mapped: dict[Path, Any] = {}
        self._bytes_read = 0

    def file(self, path: Path) -> Any:
        if path not in self._mapped:
            try:
                self._mapped[path] = safe_open(path, "pt")
            except (OSError, RuntimeError, SafetensorError) as error:
                raise StartupError(f"Cannot read the weights in {path}: {error}") from error
        return self._mapped[path]

    def count_read(self, num_bytes: int, limit: int) -> None:
        self._bytes_read += num_bytes
        if self._bytes_read > limit:
            self._mapped.clear()
            self._bytes_read = 0


class _Pickles:
    """Keeps files loaded between reads, since a load goes through all of a file's tensors."""

    def __init__(self) -> None:
        self._mapped: dict[Path, dict[str, torch.Tensor]] = {}
        self._in_memory: dict[Path, dict[str, torch.Tensor]] = {}
        self._bytes_read = 0

    def tensors(self, path: Path) -> dict[str, torch.Tensor]:
        for loaded in (self._mapped, self._in_memory):
            if path in loaded:
                return loaded[path]
        # Only PyTorch's zip format can be mapped; its older one is read whole.
        can_map = zipfile.is_zipfile(path)
        loaded = self._mapped if can_map else self._in_memory
        loaded[path] = _load_pickle(path, can_map)
        return loaded[path]

    def count_read(self, num_bytes: int) -> None:
        self._bytes_read += num_bytes
        if self._bytes_read > _MAX_MAPPED_BYTES:
            self._mapped.clear()
            self._bytes_read = 0


def _is_pickle(path: Path) -> bool:
    return path.suffix != ".safetensors"


def _load_pickle(path: Path, mmap: bool) -> dict[str, torch.Tensor]:
    """Runs no code from the file."""
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        raise StartupError(f"{path} holds more than tensors, or is damaged, so it is not loaded.") from error
    except Exception as error:
        # The error depends on where the damage is.
        problem = str(error).strip().partition("\n")[0].partition(". ")[0] or "it ends too soon"
        raise StartupError(f"Cannot read the weights in {path}, which may be damaged: {problem}") from error
    items = content.items() if isinstance(content, dict) else ()
    tensors = {str(name): value.detach() for name, value in items if isinstance(value, torch.Tensor)}
    if not tensors:
        raise StartupError(f"{path} does not hold a model's `state_dict`.")
    return tensors
