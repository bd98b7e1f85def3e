"""The shape of the KV cache. Each back end chooses its own layout in memory."""

from dataclasses import dataclass

# Tokens in a block.
BLOCK_SIZE = 16


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


@dataclass(frozen=True)
class KVCacheSpec:
    num_layers: int
    # On this rank.
    num_kv_heads: int
    head_dim: int
