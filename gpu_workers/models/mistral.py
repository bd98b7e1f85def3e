"""Mistral: Llama with a sliding window in every layer."""

from dataclasses import replace

from gpu_workers.models import llama
from gpu_workers.models.architecture import Architecture, Config


def describe(config: Config) -> Architecture:
    base = llama.describe(config)
    return replace(base, sliding_windows=(config.get("sliding_window", 4096) or 0,) * base.num_layers)
