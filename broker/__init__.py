"""The Redis inbox, routing, liveness and recovery."""
