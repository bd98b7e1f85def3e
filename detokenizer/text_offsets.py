"""Where each token starts in its choice's text, whenever that text is released."""

import codecs


class TextOffsets:
    def __init__(self) -> None:
        self._num_characters = 0
        self._partial_character = b""

    def advance(self, piece: bytes, is_last: bool = False) -> int:
        """Gives the offset of a token that adds these bytes: that of the character its first byte is in."""
        offset = self._num_characters
        if self._partial_character and piece and piece[0] & 0xC0 != 0x80:
            # The character before was cut short, and becomes U+FFFD.
            offset += 1
        raw = self._partial_character + piece
        text, num_decoded = codecs.utf_8_decode(raw, "replace", is_last)
        self._num_characters += len(text)
        self._partial_character = raw[num_decoded:]
        return offset
