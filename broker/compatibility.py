"""Whether the workers have the model that a stored request is for, and which would keep its bits."""

from broker.resume import ResumeReader
from tokenline.errors import ModelChanged
from tokenline.protocol.messages import NumericsChange, StageStatus
from tokenline.protocol.request import Request

# In format 1 a fingerprint ends with the weights' type. These are numerics; int8 makes another model.
_FLOAT_TYPES = ("bfloat16", "float16", "float32")


def check_model(request: Request, workers: list[StageStatus]) -> None:
    """For the default model, as its flags have it. Its workers may have it under different names."""
    worker, has_namesake = workers[0], any(each.model == request.model for each in workers)
    if request.model and not has_namesake and request.files_fingerprint != worker.files_fingerprint:
        raise ModelChanged(f"The request is for {request.model}, and the workers run {worker.model}.")


def numerics_change(work: ResumeReader, status: StageStatus) -> NumericsChange | None:
    """None if this worker has the arithmetic that the request was promised, or that its output came from."""
    worker = status.worker
    assert worker is not None
    # Output without numerics is from format 1, whose release had other bits on each kind of processor.
    is_same = work.numerics == worker.exact_numerics if work.numerics else not work.has_output
    if is_same:
        return None
    old_name = work.numerics.partition("+")[0]
    if old_name == worker.numerics:
        # Only the platforms tell them apart.
        return NumericsChange(work.numerics, worker.exact_numerics)
    return NumericsChange(old_name or None, worker.numerics)


def without_type(format_1_fingerprint: str) -> str:
    files, _, weight_type = format_1_fingerprint.rpartition("-")
    return files if weight_type in _FLOAT_TYPES else format_1_fingerprint
