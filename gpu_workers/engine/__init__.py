"""Continuous batching: the scheduler, and the sequences that it schedules. No tensors and no IO."""
