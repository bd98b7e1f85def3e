"""`tokenline serve`: starts every process, restarts what dies, and leaves none behind."""
