"""Checks that no request, at a limit or past one, hurts an ordinary stream or a stage."""
