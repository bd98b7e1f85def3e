"""The paged KV cache: its blocks, its prefix cache and its size."""
