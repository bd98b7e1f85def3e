"""The bytes that each token stands for in running text."""

import json
import re
from pathlib import Path
from typing import Any

from tokenline.runtime.tokenizer_files import read_tokenizer


def _byte_level_alphabet() -> dict[str, bytes]:
    """Byte-level vocabularies spell each unprintable byte as a character from U+0100 up."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    unprintable = [byte for byte in range(0x100) if byte not in printable]
    alphabet = {chr(byte): bytes([byte]) for byte in printable}
    return alphabet | {chr(0x100 + index): bytes([byte]) for index, byte in enumerate(unprintable)}


_ALPHABET = _byte_level_alphabet()


def _decoder_types(decoder: dict[str, Any] | None) -> set[str]:
    if not decoder:
        return set()
    return {decoder["type"]}.union(*map(_decoder_types, decoder.get("decoders", [])))


class Vocabulary:
    """Working in bytes makes text independent of where the token stream is cut."""

    def __init__(self, path: Path) -> None:
        self._tokenizer = read_tokenizer(path)
        decoder = self._tokenizer.decoder
        self._decoder_types = _decoder_types(json.loads(decoder.__getstate__()) if decoder else None)
        added = self._tokenizer.get_added_tokens_decoder()
        self.special = frozenset(token for token, entry in added.items() if entry.special)
        # SentencePiece and WordPiece put a space before every word, and decode the first without it.
        self.strips_first_space = decoder is None or any(
            decoder.decode([word]) == "a" and decoder.decode([word, word]) == "a a" for word in ("▁a", "a")
        )
        self._pieces: dict[int, bytes] = {}
        if "ByteLevel" in self._decoder_types:
            # An added token is plain text, unless it is also a token of the model's, such as "Ċ".
            self._pieces = {
                token: entry.content.encode()
                for token, entry in added.items()
                if self._tokenizer.model.id_to_token(token) is None or set(entry.content) - _ALPHABET.keys()
            }

    def piece(self, token: int) -> bytes:
        if token not in self._pieces:
            self._pieces[token] = self._decode_piece(token)
        return self._pieces[token]

    def _decode_piece(self, token: int) -> bytes:
        name: str | None = self._tokenizer.id_to_token(token)
        if name is None:
            # Models often have more rows than their tokenizer has tokens.
            return b""
        if "ByteLevel" in self._decoder_types:
            return b"".join(_ALPHABET.get(character) or character.encode() for character in name)
        if "ByteFallback" in self._decoder_types and re.fullmatch(r"<0x[0-9A-Fa-f]{2}>", name):
            return bytes.fromhex(name[3:5])
        if self._tokenizer.decoder is None:
            return b" " + name.encode()
        # Decoders strip the space from a first token, so put another before it.
        text: str = self._tokenizer.decoder.decode(["a", name])
        return text[1:].encode()
