"""Turns each API dialect into the one request type, and logged events back into that dialect."""
