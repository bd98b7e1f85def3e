"""Who holds each block of the KV cache, and which blocks can serve as a cached prefix."""

from collections import OrderedDict
from collections.abc import Iterable

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class BlockPool:
    """A released block keeps its content under its digest until the space is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: list[int] = []
        self._empty: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_by_digest: dict[bytes, int] = {}
        self._digest_by_block: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.size - self.used

    @property
    def used(self) -> int:
        return len(self._holders) - len(self._empty) - len(self._evictable)

    def allocate(self) -> int:
        # Used blocks come before new ones, so that memory is touched only as it is needed.
        if self._empty:
            block = self._empty.pop()
        elif len(self._holders) < self.size:
            block = len(self._holders)
            self._holders.append(0)
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_by_digest[self._digest_by_block.pop(block)]
        self._holders[block] = 1
        return block

    def find(self, digest: bytes) -> int | None:
        return self._block_by_digest.get(digest)

    def is_held(self, block: int) -> bool:
        return self._holders[block] > 0

    def share(self, block: int) -> None:
        self._evictable.pop(block, None)
        self._holders[block] += 1

    def publish(self, block: int, digest: bytes) -> None:
        if digest not in self._block_by_digest:
            self._block_by_digest[digest] = block
            self._digest_by_block[block] = digest

    def release(self, blocks: Iterable[int]) -> None:
        """Blocks are evicted in the order given."""
        for block in blocks:
            self._holders[block] -= 1
            if self._holders[block] > 0:
                continue
            if block in self._digest_by_block:
                self._evictable[block] = None
            else:
                self._empty.append(block)
