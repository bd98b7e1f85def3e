"""One choice of one request, as the scheduler tracks it."""

from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from collections.abc import Sequence as Items
from hashlib import blake2b

from gpu_workers.block_pool import BLOCK_TOKENS
from tokenline.request import Job, Sampling


class Sequence:
    def __init__(
        self,
        owner: str,
        choice: int,
        prompt: Items[int],
        generated: Items[int],
        max_tokens: int,
        sampling: Sampling,
        stream: int,
    ) -> None:
        self.owner = owner
        self.choice = choice
        self.tokens = array("i", [*prompt, *generated])
        self.prompt_length = len(prompt)
        self.max_tokens = max_tokens
        self.sampling = sampling
        # Which of the seed's random streams this choice draws from.
        self.stream = stream
        # Priority, then order of arrival. Lower runs first and is pre-empted last.
        self.rank = (0, 0)
        self.blocks = array("i")
        # Tokens whose keys and values are in the cache, or will be once the planned step has run.
        self.computed = 0
        self._digests: list[bytes] = []

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    def digest(self, block: int) -> bytes:
        """Names all tokens up to the end of this full block."""
        while len(self._digests) <= block:
            start = len(self._digests) * BLOCK_TOKENS
            before = self._digests[-1] if self._digests else b""
            content = self.tokens[start : start + BLOCK_TOKENS].tobytes()
            self._digests.append(blake2b(before + content, digest_size=16).digest())
        return self._digests[block]

    def append(self, token: int) -> str | None:
        """Returns the finish reason, if this token is the last."""
        self.tokens.append(token)
        if token in self.sampling.stop_token_ids:
            return "stop"
        return "length" if self.generated >= self.max_tokens else None


def sequences_of(owner: str, job: Job, unfinished: Mapping[int, Items[int]]) -> Iterator[Sequence]:
    """`unfinished` gives the tokens so far of each choice that is to go on."""
    # Each prompt of a list draws as it would alone, except that repeats of one prompt differ.
    streams: Counter[tuple[int, ...]] = Counter()
    n = job.sampling.n
    for index, (prompt, max_tokens) in enumerate(zip(job.prompts, job.max_tokens, strict=True)):
        for offset in range(n):
            choice = index * n + offset
            if choice in unfinished:
                stream = streams[prompt] + offset
                yield Sequence(owner, choice, prompt, unfinished[choice], max_tokens, job.sampling, stream)
        streams[prompt] += n
