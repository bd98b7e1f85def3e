"""Chat templates, tokenizing, and checks against the model's limits."""
