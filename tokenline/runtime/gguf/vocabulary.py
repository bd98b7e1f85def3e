"""The tokens in a GGUF file's metadata, and which of them are special or end a reply."""

from pathlib import Path
from typing import Any, TypeVar

from gguf.constants import TokenType

from tokenline.errors import StartupError

T = TypeVar("T")

# A file names at most three end tokens, and often one, so llama.cpp knows the others by their text.
_END_TEXTS = frozenset(
    {
        *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>"),
        *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|ifm|im_end|>", "<｜end▁of▁sentence｜>"),
        *("<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>"),
    }
)
# These count only as control tokens: to Qwen and Gemma, "</s>" is a piece of HTML.
_END_TEXTS_IF_CONTROL = frozenset(
    {
        *("</s>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["),
        *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
        *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    }
)
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED)


class GgufVocabulary:
    def __init__(self, metadata: dict[str, Any], path: Path) -> None:
        self.metadata = metadata
        self.path = path
        self.model = self.get("model", str)
        self.tokens = self.array("tokens", str)
        self.types = self.array("token_type", int) or [TokenType.NORMAL] * len(self.tokens)
        if len(self.types) < len(self.tokens):
            raise self.damaged("it has fewer token types than tokens")
        self.end_ids = self._find_end_ids()
        self._special_ids = set(self.end_ids)
        # A config may keep another vocabulary's BOS id, such as Llama's 1, which to Qwen is a quotation mark.
        bos = self.id_of("bos") if self.tokens else None
        if bos is not None and self.tokens[bos][1:].endswith((">", "]")):
            self._special_ids.add(bos)

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self.metadata.get(f"tokenizer.ggml.{key}")
        if value is None or isinstance(value, kind):
            return value
        raise self.damaged(f"`tokenizer.ggml.{key}` is {value!r:.40}, not of type {kind.__name__}")

    def array(self, key: str, kind: type[T] | tuple[type[T], ...]) -> list[T]:
        values: list[T] = self.get(key, list) or []
        # All the items of a GGUF array have one type.
        if values and not isinstance(values[0], kind):
            raise self.damaged(f"`tokenizer.ggml.{key}` holds values such as {values[0]!r:.40}")
        return values

    def id_of(self, role: str) -> int | None:
        token_id = self.get(f"{role}_token_id", int)
        if token_id is None and self.model == "llama":
            token_id = _SENTENCEPIECE_IDS.get(role)
        # Some converters write -1, as an unsigned number, for none.
        limit = len(self.tokens) or 2**31 - 1
        return token_id if token_id is not None and 0 <= token_id < limit else None

    def is_special(self, token_id: int) -> bool:
        """Whether a reply's text leaves it out."""
        token_type = self.types[token_id]
        # The converter retypes Gemma 4's special tokens for tools and thoughts, for llama.cpp to show them.
        is_retyped = self.model == "gemma4" and token_type == TokenType.USER_DEFINED
        return token_type in _SPECIAL_TYPES or is_retyped or token_id in self._special_ids

    def is_added(self, token_id: int) -> bool:
        """Whether it is found in a text before the rest is cut into words."""
        return self.types[token_id] == TokenType.USER_DEFINED or self.is_special(token_id)

    def damaged(self, detail: str) -> StartupError:
        return self.unusable(f"is damaged: {detail}")

    def unusable(self, problem: str) -> StartupError:
        return StartupError(
            f"The tokenizer in {self.path} {problem}. "
            "Give the hub name or folder of the model that the file was made from as --tokenizer."
        )

    def _find_end_ids(self) -> list[int]:
        by_text = {
            text: token_id
            for token_id, text in enumerate(self.tokens)
            if text in _END_TEXTS
            or (text in _END_TEXTS_IF_CONTROL and self.types[token_id] == TokenType.CONTROL)
        }
        ids = {*by_text.values(), *map(self.id_of, _END_ROLES)}
        # In Harmony this ends a message, and the reply goes on.
        if by_text.keys() & {"<|call|>", "<|calls|>"} and by_text.keys() & {"<|return|>", "<|flush|>"}:
            ids.discard(by_text.get("<|end|>"))
        # A grammar ends with the last.
        eos = self.id_of("eos")
        return sorted(
            (token_id for token_id in ids if token_id is not None), key=lambda id_: (id_ == eos, id_)
        )
