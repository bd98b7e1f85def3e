"""The shape of what a model keeps for each sequence. Each back end chooses its own layout in memory."""

from dataclasses import dataclass

# Tokens in a block.
BLOCK_SIZE = 16


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


def first_visible_block(position: int, sliding_window: int) -> int:
    return max(0, position + 1 - sliding_window) // BLOCK_SIZE


@dataclass(frozen=True)
class LayerCacheSpec:
    """The keys and values of one attention layer."""

    # On this rank.
    num_kv_heads: int
    head_dim: int
    # They are in window blocks, which a sequence gives back as its window moves on.
    in_window_blocks: bool = False


@dataclass(frozen=True)
class KVCacheSpec:
    layers: tuple[LayerCacheSpec, ...]
    # The widest window of the layers in window blocks, or 0 if there are none.
    sliding_window: int = 0
    # The float32 matrices of one sequence's recurrent state on this rank: each one's rows and columns.
    state_shapes: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class CacheBytes:
    """What one of each takes on a rank."""

    block: int
    window_block: int = 0
    state_slot: int = 0
