"""Guesses a sequence's next tokens from what followed its last few when they came before.

A guess only adds rows to a step. Every token is still the one that the sampler picks.
"""

from array import array

# The lengths of ending to look for. A match vouches for about as many tokens as it is long.
_ENDINGS = (24, 12, 6, 3)


def guess(tokens: "array[int]", most: int, doubt: int) -> list[int]:
    """Each step of `doubt` rules out one more of the short endings."""
    text, width = tokens.tobytes(), tokens.itemsize
    found = after = 0
    for length in reversed(_ENDINGS[: len(_ENDINGS) - doubt]):
        ending, start = text[-length * width :], len(text) - (length + 1) * width
        # A match that straddles tokens is none.
        while start >= 0 and (start := text.rfind(ending, 0, start + len(ending))) > 0 and start % width:
            start -= 1
        if start < 0:
            break
        found, after = length, start // width + length
    # What has repeated right up to the end is taken to go on repeating.
    return [tokens[after + index % (len(tokens) - after)] for index in range(min(most, found))]


def doubt_after(doubt: int, guessed: int, right: int) -> int:
    """Wasted rows raise the bar for the next guess, and a whole right one lowers it."""
    if right == guessed:
        return max(0, doubt - 1)
    return min(len(_ENDINGS) - 2, doubt + 1) if 3 * right < guessed else doubt
