"""The workloads, and prompts of exact lengths for them."""

import random
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any


@dataclass(frozen=True)
class Workload:
    clients: int
    requests: int
    prompt_tokens: int
    reply_tokens: int
    # Tokens before each prompt that all requests have in common.
    shared_tokens: int = 0


WORKLOADS = {
    "single": Workload(clients=1, requests=3, prompt_tokens=128, reply_tokens=128),
    "chat": Workload(clients=16, requests=32, prompt_tokens=256, reply_tokens=128),
    "crowd": Workload(clients=64, requests=64, prompt_tokens=32, reply_tokens=128),
    "rag": Workload(clients=6, requests=6, prompt_tokens=2048, reply_tokens=50),
    "agent": Workload(clients=16, requests=32, prompt_tokens=32, reply_tokens=64, shared_tokens=1024),
}
WARM_UP = Workload(clients=4, requests=4, prompt_tokens=64, reply_tokens=8)


class Prose:
    """Cuts prompts from Python's own reference manual, which is English and always at hand."""

    def __init__(self, tokenizer: Any, seed: int) -> None:
        self.tokenizer = tokenizer
        words = [word for topic in topics.values() for word in topic.split()]
        self.ids: list[int] = tokenizer.encode(" ".join(words), add_special_tokens=False).ids
        self._random = random.Random(seed)

    def prompts(self, workload: Workload) -> list[list[int]]:
        """New ones at each call, so that no run is answered from the cache of the one before."""
        shared = self.cut(workload.shared_tokens)
        return [shared + self.cut(workload.prompt_tokens) for _ in range(workload.requests)]

    def cut(self, length: int) -> list[int]:
        end = self._random.randint(length, len(self.ids))
        return self.ids[end - length : end]
