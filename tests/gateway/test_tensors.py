from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as some

from gateway.api.kserve.inputs import split_batch
from gateway.api.kserve.messages import InferRequest
from gateway.api.kserve.tensors import Tensor
from tests.gateway.hostile_bodies import MODELS
from tokenline.errors import InvalidRequest

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=400)
DATATYPES = some.sampled_from(
    ["BYTES", "BOOL", "INT8", "INT32", "UINT64", "FP16", "FP32", "FP64", "BF16", ""]
)
SHAPES = some.lists(some.integers(-1, 4) | some.integers(), max_size=9).map(tuple)
NAMES = some.sampled_from(
    [
        "input_lengths",
        "request_output_len",
        "temperature",
        "runtime_top_k",
        "beam_width",
        "end_id",
        "random_seed",
        "stop_words",
        "stop_words_list",
        "bad_words_list",
        "streaming",
        "guided_decoding_guide_type",
        "text_input",
        "input_ids",
    ]
)
VALUES = some.integers(-2, 9) | some.integers() | some.floats() | some.text(max_size=3) | some.booleans()


@seeded
@given(DATATYPES, SHAPES, some.binary(max_size=40))
def test_any_bytes_make_a_tensor_or_a_refusal(datatype, shape, raw):
    with suppress(InvalidRequest):
        assert len(Tensor.from_raw("x", datatype, shape, raw).raw()) == len(raw)


@seeded
@given(
    some.tuples(some.just("BYTES"), some.lists(some.text()))
    | some.tuples(some.just("INT64"), some.lists(some.integers(-(2**63), 2**63 - 1)))
    | some.tuples(some.just("FP32"), some.lists(some.floats(allow_nan=False, width=32)))
)
def test_tensors_round_trip(typed):
    tensor = Tensor("x", typed[0], (len(typed[1]),), typed[1])
    assert Tensor.from_raw("x", tensor.datatype, tensor.shape, tensor.raw()) == tensor


@seeded
@given(
    some.sampled_from(list(MODELS.by_name.values())),
    some.dictionaries(NAMES, some.lists(VALUES, max_size=4), max_size=3),
)
def test_any_inputs_make_requests_or_a_refusal(model, inputs):
    given = {model.prompt_input: ["a"] if model.kind == "ensemble" else [1]} | inputs
    tensors = [Tensor(name, "BYTES", (len(values),), values) for name, values in given.items()]
    with suppress(InvalidRequest):
        assert split_batch(InferRequest(model, "", tensors))
