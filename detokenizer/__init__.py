"""Tokens to text, stop strings, and the numbered events that go into Redis."""
