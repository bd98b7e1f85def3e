"""Renders a conversation with the model's template, and works out how to parse the reply."""

from tokenizer_workers.chat_template.renderer import ChatRenderer

__all__ = ["ChatRenderer"]
