"""Reads the tensors of GGUF files."""
