"""Finds and reads the two files that PEFT saves. Neither is mapped, since a trainer may overwrite them."""

import json
import os
import pickle
import struct
from pathlib import Path
from typing import Any, BinaryIO

import torch

from gpu_workers.memory import available_bytes, format_size
from tokenline.errors import ModelLoadFailed, StartupError
from tokenline.runtime.hub import hub_errors, snapshot

_CONFIG = "adapter_config.json"
# PEFT loads the first of these that an adapter has.
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_MAX_CONFIG_BYTES = 1 << 20
_MAX_HEADER_BYTES = 8 << 20
_HEADER_LENGTH = struct.Struct("<Q")
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# The file, its form by content, and the packed weights with what they are made from.
_COPIES_WHILE_LOADING = 4


def find_folder(source: str, revision: str | None) -> Path:
    local = Path(os.path.expanduser(source))
    if local.is_dir():
        if revision:
            raise ModelLoadFailed("it is a folder, and only an adapter on the hub has a revision.")
        return local
    if local.exists():
        raise ModelLoadFailed(f"it is a file. Give the folder in which PEFT saved {_CONFIG}.")
    if source.startswith(("/", ".", "~")):
        raise ModelLoadFailed("there is no such folder.")
    try:
        with hub_errors("it", revision):
            for name in _WEIGHTS:
                folder = snapshot(source, [_CONFIG, name], revision)
                if (folder / name).exists():
                    break
    except StartupError as error:
        raise ModelLoadFailed(error.message.removeprefix("Cannot get it: ")) from error
    return folder


def file_versions(folder: Path) -> list[tuple[int, ...]]:
    """Changes whenever either file does."""
    stats = [path.stat() for name in (_CONFIG, *_WEIGHTS) if (path := folder / name).exists()]
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / _CONFIG
    if not path.is_file():
        is_model = (folder / "config.json").exists()
        raise ModelLoadFailed(f"it has no {_CONFIG}{', and looks like a full model' * is_model}.")
    if path.stat().st_size > _MAX_CONFIG_BYTES:
        raise ModelLoadFailed(f"its {_CONFIG} is larger than {format_size(_MAX_CONFIG_BYTES)}.")
    return _json_object(path.read_bytes(), _CONFIG)


def read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    path = next((folder / name for name in _WEIGHTS if (folder / name).is_file()), None)
    if path is None:
        raise ModelLoadFailed(f"it has neither {' nor '.join(_WEIGHTS)}.")
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        require_memory_for(size)
        return _read_safetensors(file, size) if path.name == _WEIGHTS[0] else _read_pickle(file)


def require_memory_for(file_bytes: int) -> None:
    if _COPIES_WHILE_LOADING * file_bytes > (available := available_bytes()):
        raise ModelLoadFailed(
            f"its weights take {format_size(file_bytes)}, and loading them {_COPIES_WHILE_LOADING} times "
            f"that, but only {format_size(available)} of memory is free."
        )


def read_bytes(file: BinaryIO, count: int) -> torch.Tensor:
    """Fewer if the file ends first."""
    content = torch.empty(count, dtype=torch.uint8)
    return content[: file.readinto(content.numpy().data)]  # type: ignore[attr-defined]


def _read_safetensors(file: BinaryIO, size: int) -> dict[str, torch.Tensor]:
    damaged = ModelLoadFailed(f"its {_WEIGHTS[0]} is truncated or damaged.")
    (header_bytes,) = _HEADER_LENGTH.unpack(file.read(_HEADER_LENGTH.size).ljust(_HEADER_LENGTH.size))
    body_start = _HEADER_LENGTH.size + header_bytes
    if header_bytes > _MAX_HEADER_BYTES or body_start > size:
        raise damaged
    header = _json_object(file.read(header_bytes), _WEIGHTS[0])
    header.pop("__metadata__", None)
    tensors, position = {}, 0
    try:
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in _DTYPES:
                raise _not_floats(name, entry["dtype"])
            start, end = entry["data_offsets"]
            if not position == start <= end <= size - body_start:
                raise damaged
            tensors[name] = read_bytes(file, end - start).view(_DTYPES[entry["dtype"]]).view(entry["shape"])
            position = end
    except (KeyError, TypeError, ValueError, RuntimeError):
        raise damaged from None
    if body_start + position != size:
        raise damaged
    return tensors


def _read_pickle(file: BinaryIO) -> dict[str, torch.Tensor]:
    """Runs no code from the file."""
    try:
        content = torch.load(file, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ModelLoadFailed(f"its {_WEIGHTS[1]} holds more than tensors, or is damaged.") from error
    except Exception as error:
        # The error depends on where the damage is.
        raise ModelLoadFailed(f"its {_WEIGHTS[1]} is truncated or damaged.") from error
    if not isinstance(content, dict):
        raise ModelLoadFailed(f"its {_WEIGHTS[1]} does not hold a `state_dict`.")
    for name, value in content.items():
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            raise _not_floats(name, type(value).__name__)
        if value.dtype not in _DTYPES.values():
            raise _not_floats(name, value.dtype)
    # Views can make far more values than the file holds.
    require_memory_for(sum(value.nbytes for value in content.values()))
    return {str(name): value.detach() for name, value in content.items()}


def _not_floats(name: object, kind: object) -> ModelLoadFailed:
    return ModelLoadFailed(
        f"{name!s:.200} is stored as {kind!s:.20}, and not as float32, float16 or bfloat16."
    )


def _json_object(text: bytes, file_name: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise ModelLoadFailed(f"its {file_name} is truncated or damaged.")
    return content
