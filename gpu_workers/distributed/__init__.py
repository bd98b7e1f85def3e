"""Tensor parallelism. Every weight is split by output columns, so no sum is ever split."""
