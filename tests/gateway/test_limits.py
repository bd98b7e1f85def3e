"""Each limit of docs/limits.md, just past it."""

import json
import socket

import pytest

from tokenline.errors import InvalidRequest
from tokenline.schemas.native import NativeBody
from tokenline.schemas.reading import parse_body, read_json

MESSAGE = {"role": "user", "content": "a"}


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


@pytest.mark.parametrize(
    ("fields", "named", "limit"),
    [
        ({"prompt": ["a"] * 1025}, "prompt", "1024"),
        ({"prompt": ["a"] * 9, "n": 128}, "`n`", "1024"),
        ({"n": 129}, "`n`", "128"),
        ({"beam_width": 17}, "beam_width", "16"),
        ({"prompt": None, "messages": [MESSAGE] * 10_001}, "messages", "10000"),
        (
            {"prompt": None, "messages": [MESSAGE], "tools": [{"function": {"name": "f"}}] * 513},
            "tools",
            "512",
        ),
        ({"stop": ["a"] * 65}, "stop", "64"),
        ({"stop": "a" * 1025}, "stop", "1024"),
        ({"stop_token_ids": [1] * 257}, "stop_token_ids", "256"),
        ({"logit_bias": dict.fromkeys(range(4097), 1)}, "logit_bias", "4096"),
        ({"bad_words": ["a"] * 1025}, "bad_words", "1024"),
        ({"top_logprobs": 21}, "top_logprobs", "20"),
        ({"guided_json": {"description": "a" * 200_000}}, "guided_json", "200000"),
        ({"guided_json": nested(65)}, "guided_json", "64 deep"),
        ({"metadata": nested(201)}, "body", "200 deep"),
        ({"prompt": [[1] * 2**20, "a", [1] * (2**20 + 1)]}, "prompt", "2097152"),
        ({"metadata": [[]] * 2**18}, "metadata", "262144"),
        ({"metadata": [1] * (2**21 + 2**18)}, "metadata", "2359296"),
        (dict.fromkeys(map(str, range(256))), "body", "256"),
        ({"prompt": None, "messages": [dict.fromkeys(map(str, range(257)))]}, "messages[0]", "256"),
        ({"prompt": None, "messages": [{"tool_calls": [{}] * 2501}] * 2}, "messages", "5000"),
        ({"bad_words": ["a" * 257]}, "bad_words", "256"),
        ({"guided_choice": ["a"] * 40_001}, "guided_choice", "40000"),
        ({"guided_regex": "a" * 200_001}, "guided_regex", "200000"),
        ({"guided_json": json.dumps({"description": "a" * 200_000})}, "guided_json", "200000"),
        ({"chat_template_kwargs": {"a": [1] * 100_000}}, "chat_template_kwargs", "100000"),
        ({"tools": [{"function": {"name": "f", "parameters": {"a": [1] * 999}}}] * 101}, "tools", "100000"),
    ],
)
def test_a_refusal_names_the_field_and_the_limit(app, fields, named, limit):
    response = app.post("/v1/requests", json={"prompt": "a"} | fields)
    assert response.status_code == 400
    message = response.json()["error"]["message"]
    assert named in message and limit in message


def tensor(name, *values):
    return {"name": name, "datatype": "BYTES", "shape": [len(values)], "data": values}


def guided_batch(guide):
    guide_type = tensor("guided_decoding_guide_type", "json_schema")
    return {"inputs": [tensor("text_input", *"a" * 256), guide_type, tensor("guided_decoding_guide", guide)]}


INFER = "/v2/models/ensemble/infer"
GENERATE = "/v2/models/tensorrt_llm/generate"


@pytest.mark.parametrize(
    ("route", "body", "named", "limit"),
    [
        ("/v1/completions", {"prompt": [1] * (2**21 + 1)}, "prompt", "2097152"),
        ("/v1/responses", {"input": [{}] * 30_001}, "input", "30000"),
        ("/v1/responses", {"input": "a", "tools": [{}] * 513}, "tools", "512"),
        ("/v1/responses", {"input": "a", "metadata": dict.fromkeys(range(1025), "")}, "metadata", "1024"),
        ("/generate", {"inputs": "a", "parameters": {"stop": ["a"] * 65}}, "stop", "64"),
        (INFER, {"inputs": [tensor("text_input", *"a" * 257)]}, "text_input", "256"),
        (INFER, {"inputs": [tensor("x")] * 257}, "inputs", "256"),
        (INFER, {"inputs": [], "outputs": [tensor("x")] * 257}, "outputs", "256"),
        (INFER, {"inputs": [{"name": "x", "shape": [1] * 9}]}, "shape", "8"),
        (INFER, {"inputs": [tensor("x" * 1025)]}, "name", "1024"),
        (INFER, {"inputs": [], "id": "a" * 1025}, "id", "1024"),
        (INFER, {"inputs": [tensor("x", *[0] * 2**16), tensor("y", 0)]}, "`y`", "65536"),
        (INFER, {"inputs": [tensor("input_ids", *[1] * (2**20 + 1))] * 2}, "input_ids", "2097152"),
        (INFER, guided_batch("{}".ljust(4097)), "guided_decoding_guide", "1048576"),
        (INFER, guided_batch(json.dumps({"a": [1] * 400})), "guided_json", "100000"),
        (GENERATE, {"input_ids": [[1] * 2**20, [1] * (2**20 + 1)]}, "input_ids", "2097152"),
        (GENERATE, {"input_ids": json.loads("[" * 9 + "1" + "]" * 9)}, "input_ids", "8 deep"),
        (GENERATE, {"input_ids": [1], "id": "a" * 1025}, "id", "1024"),
        (GENERATE, {"input_ids": [1], "bad_words_list": [1] * 8194}, "bad_words_list", "4096"),
        (GENERATE, {"parameters": dict.fromkeys(range(257), 0)}, "parameters", "256"),
    ],
)
def test_so_does_one_in_another_dialect(app, route, body, named, limit):
    response = app.post(route, json=body)
    assert response.status_code in (400, 422)
    assert named in response.text and limit in response.text


def test_a_long_conversation_with_tools_is_within_the_limits():
    call = {"id": "a", "type": "function", "index": 0, "function": {"name": "f", "arguments": "{}"}}
    unset = dict.fromkeys(["content", "refusal", "audio", "function_call", "annotations"])
    turn = [
        {"role": "assistant", "tool_calls": [call]} | unset,
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": '{"a": [1, 2]}' * 50}]},
    ]
    body = parse_body(NativeBody, read_json(json.dumps({"messages": turn * 5000}).encode()))
    assert len(body.to_request("m", 0).prompts[0].messages) == 10_000


def test_prompts_at_the_limit_are_read():
    body = parse_body(NativeBody, read_json(json.dumps({"prompt": [[0] * 2048] * 1024}).encode()))
    assert sum(map(len, body.to_request("m", 0).prompts)) == 2**21


@pytest.mark.parametrize("token_id", [-1, 2**31, 2**32, 2**64, True, 1.0])
def test_a_token_id_is_an_integer_of_31_bits(token_id):
    parse_body(NativeBody, {"prompt": [0, 2**31 - 1]})
    with pytest.raises(InvalidRequest, match="`prompt`"):
        parse_body(NativeBody, {"prompt": [0, token_id]})


def test_the_indentation_of_a_schema_in_a_string_is_not_counted():
    body = parse_body(NativeBody, {"prompt": "a", "guided_json": "{" + " " * 300_000 + "}"})
    assert body.constraint().schema == {}


def test_a_large_body_is_refused_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", server.settings["port"]), timeout=30) as connection:
        connection.sendall(b"POST /v1/requests HTTP/1.1\r\nhost: x\r\ncontent-length: 8388609\r\n\r\n")
        assert b" 413 " in connection.recv(4096)


def test_a_large_body_of_unknown_length_is_refused_too(server):
    response = server.http.post("/v1/requests", content=(b" " * 2**20 for _ in range(9)))
    assert response.status_code == 413 and "8388608 bytes" in response.text
