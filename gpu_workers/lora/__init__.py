"""LoRA adapters: reading them, keeping them by content, and bringing them to every rank."""
