"""Stands in for a kernel module that runs in another process, such as one under an emulator.

It knows none of the module's names. Attributes and calls go through a pipe, and tensors are mirrored in a
file that both sides map: copied there before each call, and back after it.
"""

import builtins
import io
import mmap
import pickle
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy
import torch

# Sparse, like the arenas that it mirrors.
_MEMORY_BYTES = 4 << 30
_OUR_PACKAGES = ("gpu_workers", "tokenline")


@contextmanager
def remote_kernels(python, module_file):
    """`python` is the command of an interpreter that can load the module."""
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(_MEMORY_BYTES)
        command = [*python, "-I", "-S", Path(__file__).with_name("kernel_host.py"), module_file, file.name]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            try:
                yield _Remote(_Connection(process, _Mirror(mmap.mmap(file.fileno(), 0))), 0)
            finally:
                process.kill()


class _Remote:
    def __init__(self, connection, index):
        self._connection = connection
        self._index = index

    def __getattr__(self, name):
        return self._connection.ask("getattr", self, name)

    def __getitem__(self, key):
        return self._connection.ask("getitem", self, key)

    def __call__(self, *args, **kwargs):
        return self._connection.ask("call", self, args, kwargs)


class _Mirror:
    def __init__(self, memory):
        self._shared = numpy.frombuffer(memory, numpy.uint8)
        self._end = 0
        # Whole storages get a place, so that views which overlap here overlap there.
        self._storage_offsets = {}
        # Only the bytes of the views are copied. These also keep the storages alive.
        self._views = {}

    def offset_of(self, tensor):
        storage = tensor.untyped_storage()
        if not tensor.numel():
            return 0
        if storage.data_ptr() not in self._storage_offsets:
            start = self._end + (storage.data_ptr() - self._end) % mmap.PAGESIZE
            self._storage_offsets[storage.data_ptr()] = start
            self._end = start + storage.nbytes()
            assert self._end < len(self._shared)
        first = tensor.storage_offset() * tensor.itemsize
        last_item = sum(
            (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        own = torch.empty(0, dtype=torch.uint8).set_(storage)[
            first : first + (last_item + 1) * tensor.itemsize
        ]
        offset = self._storage_offsets[storage.data_ptr()] + first
        self._views[offset, len(own)] = own.numpy(), self._shared[offset : offset + len(own)]
        return offset

    def copy_out(self):
        for own, shared in self._views.values():
            shared[:] = own

    def copy_back(self):
        for own, shared in self._views.values():
            own[:] = shared


def _dlpack_type_code(dtype):
    if dtype == torch.bfloat16:
        return 4
    return 2 if dtype.is_floating_point else 0 if dtype.is_signed else 1


def _is_ours(kind):
    return kind.__module__.startswith(_OUR_PACKAGES)


class _Writer(pickle.Pickler):
    def __init__(self, file, mirror, classes):
        super().__init__(file)
        self._mirror = mirror
        self._classes = classes

    def persistent_id(self, value):
        if isinstance(value, _Remote):
            return "object", value._index
        if isinstance(value, type) and _is_ours(value):
            self._classes.append(value)
            return "class", len(self._classes) - 1
        if isinstance(value, numpy.ndarray):
            value = torch.from_numpy(value)
        if isinstance(value, torch.Tensor):
            layout = _dlpack_type_code(value.dtype), 8 * value.itemsize, tuple(value.shape), value.stride()
            return "tensor", self._mirror.offset_of(value), *layout
        return None

    def reducer_override(self, value):
        """The other side cannot import our classes, and the module only reads attributes."""
        if not _is_ours(type(value)):
            return NotImplemented
        attributes = {name: getattr(value, name) for name in dir(value) if not name.startswith("_")}
        return SimpleNamespace, (), {name: each for name, each in attributes.items() if not callable(each)}


class _Connection:
    def __init__(self, process, mirror):
        self._process = process
        self._mirror = mirror
        self._classes = []

    def ask(self, operation, *operands):
        request = io.BytesIO()
        _Writer(request, self._mirror, self._classes).dump((operation, *operands))
        if operation == "call":
            self._mirror.copy_out()
        self._process.stdin.write(request.getvalue())
        self._process.stdin.flush()
        error, result = self._read_reply()
        if operation == "call":
            self._mirror.copy_back()
        if error:
            raise getattr(builtins, error[0], RuntimeError)(error[1])
        return result

    def _read_reply(self):
        assert self._process.stdout.peek(1), f"the kernels' process ended with {self._process.wait()}"
        connection, classes = self, self._classes

        class Reader(pickle.Unpickler):
            def persistent_load(self, reference):
                match reference:
                    case "object", index:
                        return _Remote(connection, index)
                    case "instance", index, args, kwargs:
                        return classes[index](*args, **kwargs)

        return Reader(self._process.stdout).load()
