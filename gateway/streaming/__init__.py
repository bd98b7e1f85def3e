"""Carries each request's event log to its clients."""
