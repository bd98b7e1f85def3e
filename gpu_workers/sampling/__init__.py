"""From logits to tokens. `sampler.py` defines sampling; the CPU and CUDA back ends have fast samplers."""
