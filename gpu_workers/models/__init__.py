"""Describes a model as a list of layers, and loads one rank's shard of it."""
