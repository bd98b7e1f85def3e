"""The `tokenline` command."""
