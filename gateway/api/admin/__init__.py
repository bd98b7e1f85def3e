"""The routes that load and remove models and adapters. They exist only with --admin-key."""
