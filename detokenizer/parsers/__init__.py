"""A streaming parser for each form in which models write reasoning and tool calls. See `registry.py`."""
