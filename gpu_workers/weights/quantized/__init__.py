"""Reads the weights of quantized safetensors checkpoints into `GroupedWeight`s, a file for each method."""
