"""Tells whether `--model` names a GGUF model, and which."""

import os
import re
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from tokenline.errors import StartupError
from tokenline.runtime.file_digests import file_identity
from tokenline.runtime.gguf.choice import advice, choose, models_among
from tokenline.runtime.gguf.hub_source import HubGguf
from tokenline.runtime.gguf.parts import existing_parts

if TYPE_CHECKING:
    from tokenline.runtime.gguf.header import GgufHeader

_OTHER_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
# A link from the hub's site, or the name that Ollama gives a model from there.
_HUB_LINK = re.compile(
    r"(?:https?://)?(?:hf|huggingface)\.co/(?P<name>[^/?]+/[^/?]+)"
    r"(?:/(?:resolve|blob|tree)/(?P<revision>[^/?]+)(?:/(?P<file>[^?]+\.gguf))?)?"
)


class GgufSource(Protocol):
    @property
    def address(self) -> str:
        """Where the model is."""

    def version(self) -> bytes | None:
        """Changes when what is at the address does. None if it could change unseen."""

    def header(self) -> "AbstractContextManager[GgufHeader]":
        """Fetches no weights. Of the tensors, only the small ones outside the layers are sure to be there."""

    def paths(self) -> list[Path]:
        """Of all the parts, which are fetched if need be."""


class LocalGguf:
    def __init__(self, any_part: Path) -> None:
        self._paths = existing_parts(any_part)
        self.address = str(self._paths[0].absolute())

    def version(self) -> bytes | None:
        identities = [file_identity(path) for path in self._paths]
        return None if None in identities else b"".join(filter(None, identities))

    def header(self) -> "AbstractContextManager[GgufHeader]":
        # Only now, since the package `gguf` is slow to import, and a restart does not get here.
        from tokenline.runtime.gguf.header import read_gguf

        return nullcontext(read_gguf(self._paths[0]))

    def paths(self) -> list[Path]:
        return list(self._paths)


def find_gguf(name: str, revision: str | None = None, cached_only: bool = False) -> GgufSource | None:
    """None for a model in Transformers' format. With `cached_only`, the hub is not asked."""
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        return _only_model_in(path, name)
    if not path.is_file() and (link := _HUB_LINK.match(name)):
        raise StartupError(f"{name} is a link. Name the model as --model {_arguments_for(link)}")
    place, _, wanted = name.partition(":")
    if path.is_file() or (not wanted and name.lower().endswith(".gguf")):
        return LocalGguf(path)
    if not wanted:
        return None
    folder = Path(os.path.expanduser(place))
    if place and folder.is_dir():
        return LocalGguf(folder / choose(_names_in(folder), wanted, place))
    if place.startswith(("/", ".", "~")):
        raise StartupError(f"The model folder {place} does not exist.")
    source = HubGguf(place, wanted, revision, cached_only)
    return LocalGguf(source.first_part) if cached_only else source


def _arguments_for(link: re.Match[str]) -> str:
    name = f"{link['name']}:{link['file']}" if link["file"] else link["name"]
    return name if link["revision"] in (None, "main") else f"{name} --revision {link['revision']}"


def _only_model_in(folder: Path, name: str) -> LocalGguf | None:
    if (folder / "config.json").is_file() and any(any(folder.glob(pattern)) for pattern in _OTHER_WEIGHTS):
        return None
    models = models_among(_names_in(folder))
    if len(models) > 1:
        raise StartupError(f"{name} holds {len(models)} GGUF models. {advice(models, name)}")
    return LocalGguf(folder / models[0]) if models else None


def _names_in(folder: Path) -> list[str]:
    """The parts of a large model often have a folder of their own."""
    paths = [*folder.glob("*.gguf"), *folder.glob("*/*.gguf")]
    return [str(path.relative_to(folder)) for path in paths if not path.name.startswith(".")]
