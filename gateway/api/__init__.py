"""One package for each API dialect."""
