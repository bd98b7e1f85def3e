"""Runs a kernel module for remote_kernels.py: python kernel_host.py MODULE_FILE MEMORY_FILE

It needs only the standard library, so that a bare Python under an emulator can run it.
"""

import ctypes
import importlib.util
import mmap
import operator
import pickle
import sys
from pathlib import Path
from typing import NamedTuple

OPERATIONS = {
    "getattr": getattr,
    "getitem": operator.getitem,
    "call": lambda f, args, kwargs: f(*args, **kwargs),
}
PLAIN_TYPES = (type(None), bool, int, float, str, bytes, tuple, list, dict)
DLPACK_CPU = 1


class DLManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Tensor:
    """Offers memory to the module through DLPack, as a PyTorch tensor does."""

    CAPSULE_NAME = b"dltensor"

    def __init__(self, address, type_code, bits, shape, strides):
        sizes = ctypes.c_int64 * len(shape)
        self._fields = DLManagedTensor(
            address, DLPACK_CPU, 0, len(shape), type_code, bits, 1, sizes(*shape), sizes(*strides)
        )

    def __dlpack__(self, **_):
        return new_capsule(ctypes.addressof(self._fields), self.CAPSULE_NAME, None)


class Instance(NamedTuple):
    """What the module made of one of the other side's classes."""

    class_index: int
    args: tuple
    kwargs: dict


def serve(module_file, memory_file):
    spec = importlib.util.spec_from_file_location(Path(module_file).name.partition(".")[0], module_file)
    # Nothing is ever freed. The other side names these by their index.
    objects = [importlib.util.module_from_spec(spec)]
    spec.loader.exec_module(objects[0])
    with open(memory_file, "r+b") as file:
        memory = mmap.mmap(file.fileno(), 0)
    base_address = ctypes.addressof(ctypes.c_char.from_buffer(memory))

    class Reader(pickle.Unpickler):
        def persistent_load(self, reference):
            match reference:
                case "object", index:
                    return objects[index]
                case "class", index:
                    return lambda *args, **kwargs: Instance(index, args, kwargs)
                case "tensor", offset, *layout:
                    objects.append(Tensor(base_address + offset, *layout))
                    return objects[-1]

    class Writer(pickle.Pickler):
        def persistent_id(self, value):
            if type(value) in PLAIN_TYPES:
                return None
            if isinstance(value, Instance):
                return "instance", *value
            objects.append(value)
            return "object", len(objects) - 1

    while sys.stdin.buffer.peek(1):
        operation, *operands = Reader(sys.stdin.buffer).load()
        try:
            reply = None, OPERATIONS[operation](*operands)
        except Exception as error:
            reply = (type(error).__name__, str(error)), None
        Writer(sys.stdout.buffer).dump(reply)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve(*sys.argv[1:])
