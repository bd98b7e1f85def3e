"""Each limit of docs/api.md, just past it."""

import json
import socket

import pytest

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
    ],
)
def test_a_refusal_names_the_field_and_the_limit(app, fields, named, limit):
    response = app.post("/v1/requests", json={"prompt": "a"} | fields)
    assert response.status_code == 400
    message = response.json()["error"]["message"]
    assert named in message and limit in message


def test_a_large_body_is_refused_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", server.settings["port"]), timeout=30) as connection:
        connection.sendall(b"POST /v1/requests HTTP/1.1\r\nhost: x\r\ncontent-length: 8388609\r\n\r\n")
        assert b" 413 " in connection.recv(4096)


def test_a_large_body_of_unknown_length_is_refused_too(server):
    response = server.http.post("/v1/requests", content=(b" " * 2**20 for _ in range(9)))
    assert response.status_code == 413 and "8388608 bytes" in response.text
