"""Which models are served, on which versions, and how that changes."""
