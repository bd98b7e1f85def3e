"""Runs the host's side of the back end for a GPU that is not there. Needs Triton's interpreter off.

Tensors are on the meta device. Triton specializes each launch as it would for that GPU, and launches nothing.
"""

import contextlib
import io
import re
from typing import NamedTuple

import torch
import triton
from torch import distributed
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from gpu_workers.backends.cuda import executor, sampler, self_check
from gpu_workers.backends.cuda.backend import CudaBackend
from gpu_workers.backends.cuda.small_model import RandomCheckpoint, scaled_down, small_model
from gpu_workers.backends.cuda.tilings import Gpu
from gpu_workers.backends.cuda.weights import Packer
from gpu_workers.backends.interface import CPU, BatchLimits
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.models.decoder_loader import DecoderLoader
from tests.cuda.real_shapes import META, EmptyCheckpoint

# An A100, an A10 and an H100.
GPUS = {80: Gpu(80, 108, 163 * 1024), 86: Gpu(86, 72, 99 * 1024), 90: Gpu(90, 132, 227 * 1024)}


class Launch(NamedTuple):
    """A kernel, a PyTorch operation on the device, a "graph", or a "wait" of the host."""

    name: str
    grid: tuple = ()
    # Kernels that are equal in this are compiled once.
    variant: str = ""
    arguments: dict | None = None


class AbsentGpu(TorchDispatchMode):
    """One for each process."""

    def __init__(self, capability):
        super().__init__()
        self.gpu = GPUS[capability]
        self.launches = []
        self._compile_by_variant = {}
        triton.runtime.driver.set_active(_Driver(capability))
        run, compile_now = JITFunction.run, JITFunction._do_compile

        def note_variant(kernel, key, *details):
            self._variant = f"{kernel.__name__} {key}"
            self._compile_by_variant[self._variant] = lambda: compile_now(kernel, key, *details)

        def note_launch(kernel, *, grid, warmup, **arguments):
            run(kernel, grid=grid, warmup=True, **arguments)
            self.launches.append(Launch(kernel.__name__, grid, self._variant, arguments))

        JITFunction._do_compile, JITFunction.run = note_variant, note_launch
        distributed.all_gather_into_tensor = lambda *_: self.launches.append(Launch("all_gather"))
        distributed.broadcast = lambda *_: self.launches.append(Launch("broadcast"))
        executor.mark_progress = sampler.mark_progress = lambda device: (
            lambda: self.launches.append(Launch("wait"))
        )

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name, tensors = (
            operation.__name__.partition(".")[0],
            [one for one in arguments if torch.is_tensor(one)],
        )
        if name == "copy_" and tensors[0].is_meta != tensors[1].is_meta:
            self.launches.append(Launch("copy" if arguments[2:] == (True,) else "wait"))
            return tensors[0].zero_() if tensors[1].is_meta else tensors[0]
        # Anything else that needs a value from the device raises an error here.
        result = operation(*arguments, **(options or {}))
        if torch.is_tensor(result) and result.is_meta and not (operation.is_view or "empty" in name):
            self.launches.append(Launch(name))
        return result

    def load(self, shape, **changes):
        """An executor that has been warmed up as at start-up, and whose graphs note their replay."""
        model, backend = shape.architecture(**changes), CudaBackend(CPU, shape.dtype, max_lora_rank=256)
        backend.gpu, backend.packer = self.gpu, Packer(META, shape.dtype)
        decoder = DecoderLoader(model, EmptyCheckpoint(shape), backend, 0, shape.num_ranks).load()
        limits = BatchLimits(4096, 384, model.vocab_size, model.max_model_len, 10**4, 10**4, 1024)
        backend.device = META
        group = TensorParallelGroup(0, shape.num_ranks)
        loaded = backend.make_executor(decoder.forward, decoder.kv_cache_spec, limits, group)
        with self:
            loaded.warm_up()
            for key, run in loaded.graphs.items():
                run()
                loaded.graphs[key] = _Graph(self, run)
        return loaded

    def load_small_model(self, shape):
        """An executor of the self-check's model, and that model."""
        model = small_model(shape.architecture(), self_check.LENGTH)
        backend = CudaBackend(CPU, shape.dtype)
        backend.gpu, backend.packer = (
            scaled_down(self.gpu, model, self_check.LENGTH),
            Packer(META, shape.dtype),
        )
        decoder = DecoderLoader(model, RandomCheckpoint(bool(shape.forms)), backend, 0, 1).load()
        backend.device = META
        limits = self_check.limits_for(model)
        return backend.make_eager_executor(
            decoder.forward, decoder.kv_cache_spec, limits, TensorParallelGroup()
        ), model

    def launches_of(self, work):
        self.launches = []
        with self:
            work()
        return self.launches

    def compile(self, variant):
        """What ptxas says of it."""
        with (
            contextlib.redirect_stdout(io.StringIO()) as log,
            triton.knobs.nvidia.scope(),
            triton.knobs.compilation.scope(),
        ):
            triton.knobs.nvidia.dump_ptxas_log = triton.knobs.compilation.always_compile = True
            built = self._compile_by_variant[variant]()
        return {
            "kernel": built.name,
            "shared_bytes": built.metadata.shared,
            "registers": int(re.search(r"Used (\d+) registers", log.getvalue())[1]),
            "spilled_bytes": sum(map(int, re.findall(r"(\d+) bytes spill", log.getvalue()))),
            "warnings": re.findall(r".*(?:warning|C75\d\d).*", log.getvalue()),
            "instructions": [name for name in ("mma.sync", "wgmma.mma") if name in built.asm["ptx"]],
        }


class _Graph(NamedTuple):
    gpu: AbsentGpu
    run: object

    def __call__(self):
        self.gpu.launches.append(Launch("graph"))


class _Driver(NamedTuple):
    capability: int

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)
