"""OpenAI's chat and completions dialect."""
