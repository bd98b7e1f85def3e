"""One package for each API dialect. `registry` lists them."""
