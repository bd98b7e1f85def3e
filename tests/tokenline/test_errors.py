import copy
import multiprocessing
import pickle

import pytest

from tokenline import errors
from tokenline.protocol import codec
from tokenline.protocol.messages import Failed

KINDS = [kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, Exception)]


def through_a_queue(error):
    queue = multiprocessing.get_context("fork").Queue()
    queue.put(error)
    return queue.get(timeout=30)


def through_the_wire(error):
    return codec.decode(codec.encode(Failed("attempt", error.to_record()))).error.to_error()


@pytest.mark.parametrize(
    "travel",
    [lambda e: pickle.loads(pickle.dumps(e)), copy.copy, copy.deepcopy, through_a_queue, through_the_wire],
)
def test_every_error_arrives_whole(travel):
    for kind in KINDS:
        arrived = travel(kind("It broke: é", param="prompt", retryable=not kind.retryable))
        assert type(arrived) is kind and str(arrived) == "It broke: é"
        assert (arrived.code, arrived.param, arrived.retryable) == (kind.code, "prompt", not kind.retryable)


def test_an_unknown_code_is_kept():
    error = pickle.loads(pickle.dumps(errors.ErrorRecord("from_the_future", "?").to_error()))
    assert error.code == "from_the_future"
