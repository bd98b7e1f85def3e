"""Reads checkpoints, and quantizes their weights."""
