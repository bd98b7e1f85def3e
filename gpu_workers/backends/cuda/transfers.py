"""Copies between host and device that do not wait. PyTorch reuses a pinned buffer only after its copy."""

from collections.abc import Callable

import torch

Wait = Callable[[], None]


def host_buffer(num_words: int, device: torch.device) -> torch.Tensor:
    return torch.empty(num_words, dtype=torch.int32, pin_memory=device.type == "cuda")


def upload(host: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.empty(host.shape, dtype=host.dtype, device=device).copy_(host, non_blocking=True)


def mark_progress(device: torch.device) -> Wait:
    """Returns what waits until the device has done all that was launched so far."""
    if device.type != "cuda":
        return lambda: None
    wait: Wait = torch.cuda.current_stream(device).record_event().synchronize
    return wait


class BackgroundUploader:
    """For another thread. Its own stream keeps copies out of the steps' way, and out of their memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def upload(self, host: torch.Tensor) -> torch.Tensor:
        """Returns once it is there."""
        if self._stream is None:
            return host
        # Each thread begins on GPU 0, where leaving the stream would open a context.
        torch.cuda.set_device(self._device)
        with torch.cuda.stream(self._stream):
            uploaded = host.to(self._device)
        # Once it is freed, its memory then waits for the steps that had been launched.
        uploaded.record_stream(torch.cuda.default_stream(self._device))
        return uploaded
