"""vLLM's additions to chats and completions, through the real stages and a scripted model."""

import json
import secrets

import pytest

from tests.support.openai_api import complete
from tests.support.streams import chunks, frames

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
HEADER = "x-tokenline-fingerprint"


@pytest.fixture
def server(scripted_server):
    scripted_server.script("Yes, sure")
    return scripted_server


def chat(server, **body):
    response = server.http.post(CHAT, json={"messages": HELLO, **body})
    assert response.status_code == 200, response.text
    return response.json()


def events_of(server, request_id):
    with server.http.stream("GET", f"/v1/requests/{request_id}/events") as response:
        return [json.loads(data) for _, data in frames(response)]


def test_a_chat_has_its_token_ids_streamed_or_not(server):
    expected = server.http.post("/tokenize", json={"messages": HELLO}).json()["tokens"]
    reply = chat(server, return_token_ids=True, n=2, max_tokens=3)
    assert reply["prompt_token_ids"] == expected
    assert [choice["token_ids"] for choice in reply["choices"]] == [list(b"Yes")] * 2

    first, *others = chunks(server, CHAT, {"messages": HELLO, "return_token_ids": True, "max_tokens": 3})
    assert first["prompt_token_ids"] == expected and not any("prompt_token_ids" in one for one in others)
    assert [one["choices"][0]["token_ids"] for one in others] == [[byte] for byte in b"Yes"]
    assert "token_ids" not in json.dumps(chat(server))


@pytest.mark.parametrize("mode", [{}, {"echo": True}, {"best_of": 3}, {"beam_width": 2}], ids=str)
def test_each_choice_of_a_completion_has_its_own_prompts_ids(server, mode):
    body = {"prompt": ["ab", "cde"], "n": 2, "max_tokens": 3, "return_token_ids": True, **mode}
    expected = [list(b"ab")] * 2 + [list(b"cde")] * 2
    choices = complete(server, **body)["choices"]
    assert [choice["prompt_token_ids"] for choice in choices] == expected
    assert choices[0]["token_ids"] == choices[2]["token_ids"] == list(b"Yes")
    streamed = [one["choices"][0] for one in chunks(server, COMPLETIONS, body)]
    openings = {one["index"]: one["prompt_token_ids"] for one in streamed if "prompt_token_ids" in one}
    assert openings == dict(enumerate(expected))
    assert [token for one in streamed if one["index"] == 0 for token in one["token_ids"]] == list(b"Yes")


@pytest.mark.parametrize("mode", [{}, {"best_of": 3}, {"echo": True}, {"echo": True, "logprobs": 4}], ids=str)
def test_prompt_logprobs_are_in_vllms_shape_for_every_choice(server, mode):
    reply = complete(server, prompt=["abc", "de!f"], n=2, max_tokens=3, prompt_logprobs=2, **mode)
    assert reply["usage"]["completion_tokens"] == 12
    for choice, prompt in zip(reply["choices"], ["abc", "abc", "de!f", "de!f"], strict=True):
        assert choice["text"] == (prompt if "echo" in mode else "") + "Yes"
        assert (choice["logprobs"] is not None) == ("logprobs" in mode)
        first, *others = choice["prompt_logprobs"]
        assert first is None
        for letter, entries in zip(prompt[1:], others, strict=True):
            own = entries[str(ord(letter))]
            assert next(iter(entries.values())) is own and own["decoded_token"] == letter
            assert sorted(entry["rank"] for entry in entries.values()) == sorted({1, 2, own["rank"]})


def test_a_chats_prompt_logprobs_stay_out_of_its_message(server):
    reply = chat(server, prompt_logprobs=0, logprobs=True, max_tokens=3, return_token_ids=True)
    (choice,) = reply["choices"]
    assert choice["message"]["content"] == "Yes" and len(choice["logprobs"]["content"]) == 3
    scored = [int(token) for entries in reply["prompt_logprobs"][1:] for token in entries]
    assert scored == reply["prompt_token_ids"][1:]


def test_the_native_log_scores_a_prompt_once_for_all_its_choices(server):
    request_id = server.client.submit(
        prompt="abc", n=2, max_tokens=3, prompt_logprobs=1, return_token_ids=True
    )
    accepted, *tokens, _ = events_of(server, request_id)
    assert accepted["prompt_token_ids"] == [list(b"abc")]
    scored = [event for event in tokens if "prompt_logprobs" in event]
    assert [(event["choice"], event["token_id"]) for event in scored] == [(0, byte) for byte in b"abc"]
    result = server.client.get(request_id)
    assert result["prompt_token_ids"] == [list(b"abc")]
    assert result["choices"][0]["prompt_logprobs"] == [event["prompt_logprobs"] for event in scored]
    assert [choice["token_ids"] for choice in result["choices"]] == [list(b"Yes")] * 2


@pytest.mark.parametrize("continuous_usage", [False, True])
@pytest.mark.parametrize(
    ("route", "body"), [(CHAT, {"messages": HELLO}), (COMPLETIONS, {"prompt": "ab", "prompt_logprobs": 0})]
)
def test_a_stream_resumes_with_the_same_chunks_after_any_event(server, route, body, continuous_usage):
    body = body | {"stream": True, "n": 2, "max_tokens": 3, "return_token_ids": True}
    body["stream_options"] = {"include_usage": True, "continuous_usage_stats": continuous_usage}

    def read(headers):
        with server.http.stream("POST", route, json=body, headers=headers) as response:
            return response.headers[HEADER], list(frames(response))

    fingerprint, whole = read({})
    for index, (event_id, _) in enumerate(whole[:-1]):
        if event_id:
            assert read({"last-event-id": event_id}) == (fingerprint, whole[index + 1 :])


def test_continuous_usage_counts_each_choice_so_far(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"messages": HELLO, "n": 2, "max_tokens": 2, "stream_options": options}
    usages = [one["usage"] for one in chunks(server, CHAT, body)]
    assert [usage["completion_tokens"] for usage in usages] == [0, 0, 1, 1, 2, 2, 4]
    assert {usage["total_tokens"] - usage["completion_tokens"] for usage in usages} == {
        usages[-1]["prompt_tokens"]
    }


@pytest.mark.parametrize("included", [True, False])
def test_reasoning_has_both_of_vllms_names_unless_it_is_left_out(server, included):
    server.script("Hm</think>Yes")
    body = {"include_reasoning": included, "chat_template_kwargs": {"enable_thinking": True}}
    message = chat(server, **body)["choices"][0]["message"]
    deltas = [one["choices"][0]["delta"] for one in chunks(server, CHAT, body | {"messages": HELLO})]
    reasoning = "Hm" if included else ""
    for name, expected in {"content": "Yes", "reasoning": reasoning, "reasoning_content": reasoning}.items():
        assert message.get(name, "") == "".join(delta.get(name, "") for delta in deltas) == expected


@pytest.mark.parametrize(
    ("body", "stop_reason"),
    [({}, None), ({"max_tokens": 1}, None), ({"stop": ", s"}, ", s"), ({"stop_token_ids": [44]}, 44)],
)
def test_stop_reason_names_the_requests_own_stop(server, body, stop_reason):
    assert chat(server, **body)["choices"][0]["stop_reason"] == stop_reason
    assert chunks(server, COMPLETIONS, body | {"prompt": "a"})[-1]["choices"][0]["stop_reason"] == stop_reason


def test_usage_has_the_cached_tokens(server):
    body = {"prompt": secrets.token_hex(20), "n": 3, "max_tokens": 2}
    assert complete(server, **body)["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}
    assert complete(server, **body)["usage"]["prompt_tokens_details"] == {"cached_tokens": 32}
    last = chunks(server, COMPLETIONS, body | {"stream_options": {"include_usage": True}})[-1]
    assert last["usage"]["prompt_tokens_details"] == {"cached_tokens": 32}
    assert server.client.generate(**body)["usage"]["prompt_tokens_details"] == {"cached_tokens": 32}


def test_every_dialect_has_the_fingerprint(server):
    fingerprint = chat(server)["system_fingerprint"]
    assert fingerprint.startswith("fp_")
    assert {one["system_fingerprint"] for one in chunks(server, COMPLETIONS, {"prompt": "a"})} == {
        fingerprint
    }
    text_input = {"name": "text_input", "datatype": "BYTES", "shape": [1, 1], "data": ["a"]}
    max_tokens = {"name": "max_tokens", "datatype": "INT32", "shape": [1, 1], "data": [2]}
    bodies = {
        CHAT: {"messages": HELLO, "stream": True},
        COMPLETIONS: {"prompt": "a"},
        "/v1/responses": {"input": "a"},
        "/generate": {"inputs": "a"},
        "/generate_stream": {"inputs": "a"},
        "/v2/models/ensemble/generate": {"text_input": "a", "max_tokens": 2},
        "/v2/models/ensemble/infer": {"inputs": [text_input, max_tokens]},
        "/v1/requests": {"prompt": "a"},
    }
    for route, body in bodies.items():
        response = server.http.post(route, json=body)
        assert response.headers.get(HEADER) == fingerprint, (route, response.text)
    request_id = response.json()["id"]
    assert events_of(server, request_id)[0]["fingerprint"] == fingerprint
    for route in (f"/v1/requests/{request_id}", f"/v1/requests/{request_id}/events?after=1"):
        assert server.http.get(route).headers[HEADER] == fingerprint


def test_echo_keeps_special_tokens_and_offsets_point_into_the_text(server):
    server.script("x<|im_start|>y")
    (choice,) = complete(server, prompt="<|im_start|>a", echo=True, logprobs=0)["choices"]
    assert choice["text"] == "<|im_start|>axy"
    assert choice["logprobs"]["text_offset"] == [0, 12, 13, 14, 14, 15]
