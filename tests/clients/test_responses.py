from typing import Literal

import openai
import pydantic
import pytest

from tests.support.openai_api import sdk
from tests.support.waiting import wait_until


class Light(pydantic.BaseModel):
    colour: Literal["red", "green"]


def test_parse_stream_retrieve_and_delete(server):
    responses = sdk(server).responses
    options = {"model": server.model, "input": "Hi", "text_format": Light}
    parsed = responses.parse(**options, temperature=0, metadata={"a": "b"})
    with responses.stream(**options, temperature=0) as stream:
        events = list(stream)
        final = stream.get_final_response()
    assert isinstance(parsed.output_parsed, Light) and final.output_parsed == parsed.output_parsed
    assert final.status == "completed" and len(events) > 4
    assert [event.sequence_number for event in events] == list(range(len(events)))
    with responses.stream(response_id=final.id, starting_after=3) as again:
        assert [event.type for event in again] == [event.type for event in events[4:]]

    stored = responses.retrieve(parsed.id)
    assert (stored.output_text, stored.usage) == (parsed.output_text, parsed.usage)
    assert stored.metadata == {"a": "b"}
    responses.delete(parsed.id)
    unstored = responses.create(model=server.model, input="Hi", max_output_tokens=2, store=False)
    assert (unstored.status, unstored.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    for gone in (parsed, unstored):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone.id)


def test_a_function_call_and_its_result_continue_the_conversation(server):
    responses = sdk(server).responses
    tools = [{"type": "function", "name": "set_light", "parameters": Light.model_json_schema()}]
    options = {"model": server.model, "tools": tools, "temperature": 0}
    with responses.stream(
        input="Go", tool_choice={"type": "function", "name": "set_light"}, **options
    ) as stream:
        pieces = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        first = stream.get_final_response()
    (call,) = first.output
    assert call.name == "set_light" and "".join(pieces) == call.arguments
    Light.model_validate_json(call.arguments)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "done"}
    by_id = responses.create(input=[result], previous_response_id=first.id, max_output_tokens=5, **options)
    in_full = responses.create(
        input=[{"role": "user", "content": "Go"}, call, result], max_output_tokens=5, **options
    )
    assert (by_id.output_text, by_id.usage.total_tokens) == (in_full.output_text, in_full.usage.total_tokens)
    assert by_id.usage.input_tokens > first.usage.total_tokens


def test_a_background_response_is_polled_and_cancelled(server):
    responses = sdk(server).responses
    options = {"model": server.model, "max_output_tokens": 20, "temperature": 0, "background": True}
    with server.steps.held():
        started = responses.create(input="Hi", **options)
        assert started.status in ("queued", "in_progress")
        server.steps.allow(3)
        wait_until(lambda: responses.retrieve(started.id).output_text)
        with pytest.raises(openai.BadRequestError, match="not ended"):
            responses.create(input="More", previous_response_id=started.id, **options)
        assert responses.cancel(started.id) == responses.cancel(started.id) == responses.retrieve(started.id)
        assert responses.retrieve(started.id).status == "cancelled"


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"tools": [{"type": "web_search"}, {"type": "funtion", "name": "f"}]}, "tools[1].type"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [{"type": "namespace", "name": "a", "tools": [{"name": "?"}]}]}, "tools[0].tools[0].name"),
        (
            {"tools": [{"name": "a__b"}, {"type": "namespace", "name": "a", "tools": [{"name": "b"}]}]},
            "tools",
        ),
        ({"tools": [{"name": "f", "paramters": {}}]}, "tools[0].paramters"),
        ({"tool_choice": {"type": "allowed_tools", "tools": [{"name": "f"}]}}, "tool_choice"),
        ({"max_output_tokens": -2}, "max_output_tokens"),
        ({"input": [{"type": "item_reference"}]}, "input[0].id"),
        ({"input": [{"type": "web_search_call"}]}, "input"),
        ({"input": [{"type": "reasoning", "content": [1]}]}, "input[0].content"),
        ({"input": [{"type": "custom_tool_call", "input": {}}]}, "input[0].input"),
        ({"input": [{"type": "configuration_update", "tools": {}}]}, "input[0].tools"),
        ({"input": [{"type": "configuration_update"}] * 1025}, "input"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"instrucions": "Be brief."}, "instrucions"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content"),
        ({"truncation": "middle"}, "truncation"),
        ({"n": 2}, "n"),
    ],
)
def test_what_is_not_supported_is_named(server, body, param):
    response = server.http.post("/v1/responses", json={"input": "Hi", **body})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
