"""Runs a model that has no family of ours on its own Transformers modules."""
