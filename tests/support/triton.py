"""Calls with the real tritonclient."""

import queue

import numpy as np
from tritonclient import grpc, http
from tritonclient.utils import np_to_triton_dtype


def connect(server, protocol=grpc):
    port = server.settings["port" if protocol is http else "grpc_port"]
    return protocol.InferenceServerClient(f"127.0.0.1:{port}")


def tensors(protocol=grpc, integers=np.int32, **values):
    """A bare value is a batch of one."""
    dtype_by_kind = {"U": object, "i": integers, "f": np.float32, "b": bool}
    inputs = []
    for name, value in values.items():
        array = np.array(value, ndmin=2)
        array = array.astype(np.uint64 if name == "random_seed" else dtype_by_kind[array.dtype.kind])
        tensor = protocol.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
        inputs.append(tensor.set_data_from_numpy(array))
    return inputs


def open_stream(client, headers=None):
    results = queue.Queue()
    client.start_stream(lambda result, error: results.put(error or result), headers=headers)
    return results


def is_final(result):
    return result.get_response().parameters["triton_final_response"].bool_param


def streamed(server, model, **values):
    """Leaving the block half-closes the call, and waits for the server to end it."""
    with connect(server) as client:
        results = open_stream(client)
        client.async_stream_infer(model, tensors(**values))
    results = list(results.queue)
    assert not any(isinstance(result, Exception) for result in results), results
    assert list(map(is_final, results)) == [False] * (len(results) - 1) + [True]
    return results
