"""Tokenline's own API."""
