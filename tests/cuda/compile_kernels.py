"""Compiles what real steps would launch, for the GPU generation given. Needs the interpreter off."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from gpu_workers.backends.cuda.executor import dummy_batch
from gpu_workers.backends.cuda.inputs import InputBuffer
from gpu_workers.backends.cuda.operations import CudaOperations
from gpu_workers.backends.cuda.sampler import CudaSampler
from gpu_workers.backends.interface import CPU, BatchLimits
from gpu_workers.layers.operations import AttentionSpec, FusedLinear, Linear, Norm


def compile_in_place_of_running(kernel, *arguments, grid, warmup, **options):
    given = dict(zip(kernel.arg_names, arguments, strict=False))
    given |= {name: options.pop(name) for name in kernel.arg_names if name in options}
    signature, constants, aligned = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        value = given[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = mangle_type(value)
        if not parameter.do_not_specialize and (torch.is_tensor(value) or value % 16 == 0 < value):
            aligned[index,] = [["tt.divisibility", 16]]
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    built = triton.compile(ASTSource(kernel, signature, constants, aligned), target, options)
    facts = {"kernel": built.name, "shared": built.metadata.shared, "bytes": len(built.asm["cubin"])}
    print(
        json.dumps(
            facts | {"instructions": [name for name in ("mma.sync", "wgmma.mma") if name in built.asm["ptx"]]}
        )
    )


def launch_a_layer(rows, dtype, llama):
    """Llama's kind of layer, or one with all that it lacks."""
    width, size = 512, 128 if llama else 80
    inputs = InputBuffer(BatchLimits(rows, rows, 16, 16, 1), CPU)
    inputs.fill(dummy_batch(rows, rows))
    operations = CudaOperations(inputs.device_batch(), torch.zeros(1, 2, 16, 2, size, dtype=dtype), None)
    hidden, vector = torch.zeros(rows, width), torch.zeros(width)
    norm = Norm(vector, None if llama else vector, 1e-5, not llama)
    linear = Linear(torch.zeros(width, width, dtype=dtype), None if llama else vector)
    operations.linear(hidden, FusedLinear(linear, norm, "silu" if llama else "gelu_tanh", linear))
    operations.linear(hidden, FusedLinear(linear), hidden)
    if rows == 1:
        heads, head_norm = (8, None) if llama else (2, norm)
        rotary = torch.zeros(16, 128 if llama else 20)
        operations.attention(hidden, AttentionSpec(0, heads, 2, size, 0.1, 0, rotary, head_norm, head_norm))


if __name__ == "__main__":
    JITFunction.run = compile_in_place_of_running
    for rows in (1, 100, 300):
        launch_a_layer(rows, torch.bfloat16, llama=True)
    launch_a_layer(1, torch.float16, llama=False)
    CudaSampler(1, CPU)._launch(torch.zeros(1, 128256), torch.zeros(1, 128256))
