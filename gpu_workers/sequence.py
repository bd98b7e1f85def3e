"""One run of tokens, as the scheduler tracks it."""

from array import array
from collections.abc import Sequence as Items
from copy import copy
from hashlib import blake2b

from gpu_workers.block_pool import BLOCK_TOKENS
from tokenline.grammars import Matcher
from tokenline.request import Sampling

# Priority, the request's order of arrival, then its own. Lower runs first and is pre-empted last.
Rank = tuple[int, int, int]


class Sequence:
    """`logged` is what has been reported of it so far, which with `echo` begins with the prompt."""

    def __init__(
        self,
        owner: str,
        lane: int,
        prompt: Items[int],
        logged: Items[int],
        max_tokens: int,
        sampling: Sampling,
        stream: int,
        matcher: Matcher | None,
        tenant: str,
    ) -> None:
        self.owner = owner
        self.lane = lane
        self.tokens = array("i", prompt)
        self.prompt_length = len(prompt)
        # Prompt tokens that have yet to be reported with their logprobs.
        self.unscored = max(0, len(prompt) - len(logged)) if sampling.echo else 0
        self.max_tokens = max_tokens
        self.sampling = sampling
        # Which of the seed's random streams this draws from.
        self.stream = stream
        self.matcher = matcher
        self.rank: Rank = (0, 0, 0)
        self.blocks = array("i")
        # Tokens whose keys and values are in the cache, or will be once the planned step has run.
        self.computed = 0
        # How badly guesses of its next tokens have lately done.
        self.doubt = 0
        self._digests: list[bytes] = []
        self._tenant = blake2b(tenant.encode(), digest_size=16).digest()
        self.extend(list(logged[len(prompt) :] if sampling.echo else logged))

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def first_output(self) -> int:
        """The first position whose logits are still needed."""
        return max(0, len(self.tokens) - self.unscored - 1)

    @property
    def may_guess(self) -> bool:
        return not (self.matcher or self.unscored or self.sampling.beam_width > 1)

    def digest(self, block: int) -> bytes:
        """Names the tenant, and all tokens up to the end of this full block."""
        while len(self._digests) <= block:
            start = len(self._digests) * BLOCK_TOKENS
            before = self._digests[-1] if self._digests else self._tenant
            content = self.tokens[start : start + BLOCK_TOKENS].tobytes()
            self._digests.append(blake2b(before + content, digest_size=16).digest())
        return self._digests[block]

    def extend(self, tokens: list[int]) -> None:
        self.tokens.extend(tokens)
        if self.matcher and tokens:
            self.matcher.consume_tokens(tokens)

    def finish_reason(self, token: int) -> str | None:
        """What it would be if this token came next."""
        if token in self.sampling.stop_token_ids:
            return "stop"
        for *before, last in self.sampling.stop_sequences:
            start = len(self.tokens) - len(before)
            if last == token and start >= self.prompt_length and self.tokens[start:].tolist() == before:
                return "stop"
        return "length" if self.generated + 1 >= self.max_tokens else None

    def twin(self) -> "Sequence":
        """The same tokens, with no place in the scheduler yet."""
        twin = copy(self)
        twin.tokens, twin._digests, twin.blocks, twin.computed = (
            self.tokens[:],
            self._digests[:],
            array("i"),
            0,
        )
        twin.matcher = self.matcher and self.matcher.deep_copy()
        return twin
