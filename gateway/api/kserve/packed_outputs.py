"""A response's tensors as bytes, for gRPC, whose messages must be whole in memory."""

from gateway.api.kserve.messages import InferResponse
from gateway.api.kserve.output_tensors import InferOutput, PackedTensor
from gateway.http.pacing import Pacer
from tokenline.errors import InvalidRequest

# Sending a message copies it several times, on the event loop.
MAX_GRPC_OUTPUT_BYTES = 32 << 20


async def pack(output: InferOutput) -> InferResponse:
    size = sum([tensor.raw_size for tensor in output.tensors])
    if size > MAX_GRPC_OUTPUT_BYTES:
        largest = max(output.tensors, key=lambda tensor: tensor.raw_size)
        raise InvalidRequest(
            f"With `{largest.name}`, a response has {size} bytes of tensors, over gRPC's limit of "
            f"{MAX_GRPC_OUTPUT_BYTES}. Send fewer rows, set `exclude_input_in_output`, or use HTTP.",
            largest.name,
        )
    pacer = Pacer()
    tensors = []
    for tensor in output.tensors:
        chunks = []
        for chunk in tensor.raw_chunks():
            chunks.append(chunk)
            if pacer.spend(len(chunk)):
                await pacer.wait_for_turn()
        tensors.append(PackedTensor(tensor.name, tensor.datatype, tensor.shape, b"".join(chunks)))
    return InferResponse(tensors, output.final, output.warnings)
