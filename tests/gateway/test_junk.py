"""Junk in any field is served or refused, and breaks nothing."""

import json
import random
from collections import Counter

import pytest

from gateway.api.openai.bodies import ChatBody, CompletionBody
from gateway.api.responses.bodies import ResponseBody
from gateway.api.tgi.bodies import Parameters
from tests.support.faults import assert_no_fault, is_stream, no_faults
from tests.support.toy_worker import BROKEN_TOKEN
from tokenline.schemas.native import NativeBody

JUNK = [None, True, 0, 1, -1, 3, 1.5, 1e308, 2**70, "", "a", "\0", [], [1], ["a"], [[1]], [None], [{}], {}]
JUNK += [{"1": 1}, {"type": "x"}, {"type": "regex", "value": 3}, [{"type": "function"}]]
TRITON_FIELDS = [
    "text_input",
    "stop_words",
    "top_k",
    "top_p",
    "beam_width",
    "end_id",
    "stop_words_list",
    "parameters",
]
MESSAGES = [{"role": "user", "content": "a"}]
TGI_ROUTES = ("/generate", "/generate_stream")
# Each route, with a valid body and the fields to put junk in.
TARGETS = [
    ("/v1/completions", {"prompt": "a"}, CompletionBody.model_fields),
    ("/v1/completions", {"prompt": "a", "stream": True}, CompletionBody.model_fields),
    ("/v1/chat/completions", {"messages": MESSAGES}, ChatBody.model_fields),
    ("/v1/chat/completions", {"messages": MESSAGES, "stream": True}, ChatBody.model_fields),
    ("/v1/requests", {"prompt": "a"}, NativeBody.model_fields),
    ("/v1/responses", {"input": "a"}, ResponseBody.model_fields),
    ("/v1/responses", {"input": "a", "stream": True}, ResponseBody.model_fields),
    *[(route, {}, Parameters.model_fields) for route in TGI_ROUTES],
    ("/v2/models/ensemble/generate", {"text_input": "a"}, TRITON_FIELDS),
    (
        "/v2/models/tensorrt_llm/generate_stream",
        {"input_ids": [5]},
        [*TRITON_FIELDS, "input_ids", "input_lengths"],
    ),
    ("/tokenize", {"prompt": "a"}, ["prompt", "messages", "tools", "inputs"]),
]


def junk_requests(count):
    rng = random.Random(0)
    for _ in range(count):
        route, valid_body, fields = rng.choice(TARGETS)
        junk = {rng.choice(list(fields)): rng.choice(JUNK) for _ in range(rng.randint(1, 2))}
        body = valid_body | junk
        yield route, {"inputs": "a", "parameters": body} if route in TGI_ROUTES else body


def send_all(server, requests):
    outcomes = Counter()
    with no_faults(server):
        for route, body in requests:
            response = server.http.post(route, content=json.dumps(body))
            assert_no_fault(response, body)
            if is_stream(response):
                outcomes["streamed"] += 1
            elif response.is_success:
                outcomes["served"] += 1
    return outcomes


def breaks_the_toy_model(body):
    values = [BROKEN_TOKEN, [BROKEN_TOKEN], [[BROKEN_TOKEN]], {str(BROKEN_TOKEN): 1}]
    return any(body.get(field) in values for field in ("prompt", "input_ids", "logit_bias"))


def test_a_little_junk_breaks_nothing(small_cache_server):
    requests = [(route, body) for route, body in junk_requests(400) if not breaks_the_toy_model(body)]
    outcomes = send_all(small_cache_server, requests)
    assert outcomes["served"] > 10 and outcomes["streamed"] > 10


@pytest.mark.slow
def test_much_junk_breaks_nothing_on_the_real_worker(short_context_server):
    outcomes = send_all(short_context_server, junk_requests(1500))
    assert outcomes["served"] > 50 and outcomes["streamed"] > 50
