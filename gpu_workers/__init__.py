"""The scheduler, the paged KV cache, models, sampling and kernels."""
