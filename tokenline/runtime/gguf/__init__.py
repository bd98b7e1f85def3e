"""GGUF files as a source of models."""
