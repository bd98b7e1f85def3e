"""The same few fused operations, once for each kind of hardware."""
