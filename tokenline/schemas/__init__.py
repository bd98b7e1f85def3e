"""Checks JSON request bodies: the native one, and the parts that other dialects share with it."""
