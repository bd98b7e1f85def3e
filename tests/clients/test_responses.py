import json
from contextlib import suppress
from itertools import islice
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.processes import Server
from tests.support.waiting import wait_until


class Light(pydantic.BaseModel):
    colour: Literal["red", "green"]


def sdk(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused").responses


def test_parse_stream_retrieve_and_delete(server):
    responses, options = sdk(server), {"model": server.model, "input": "Hi", "text_format": Light}
    parsed = responses.parse(**options, temperature=0, metadata={"a": "b"})
    with responses.stream(**options, temperature=0) as stream:
        events = list(stream)
        final = stream.get_final_response()
    assert final.output_parsed == parsed.output_parsed and final.status == "completed"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    with responses.stream(response_id=final.id, starting_after=3) as again:
        assert [event.type for event in again] == [event.type for event in events[4:]]

    stored = responses.retrieve(parsed.id)
    assert (stored.output_text, stored.metadata, stored.usage) == (
        parsed.output_text,
        {"a": "b"},
        parsed.usage,
    )
    responses.delete(parsed.id)
    unstored = responses.create(model=server.model, input="Hi", max_output_tokens=2, store=False)
    assert (unstored.status, unstored.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    for gone in (parsed, unstored):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone.id)


def test_a_function_call_and_its_result_continue_the_conversation(server):
    responses = sdk(server)
    tools = [{"type": "function", "name": "set_light", "parameters": Light.model_json_schema()}]
    options = {"model": server.model, "tools": tools, "temperature": 0}
    with responses.stream(
        input="Go", tool_choice={"type": "function", "name": "set_light"}, **options
    ) as stream:
        pieces = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        first = stream.get_final_response()
    (call,) = first.output
    assert (
        call.name == "set_light" and Light(**json.loads(call.arguments)) and "".join(pieces) == call.arguments
    )

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "done"}
    by_id = responses.create(input=[result], previous_response_id=first.id, max_output_tokens=5, **options)
    in_full = responses.create(
        input=[{"role": "user", "content": "Go"}, call, result], max_output_tokens=5, **options
    )
    assert (by_id.output_text, by_id.usage) == (in_full.output_text, in_full.usage)
    assert by_id.usage.input_tokens > first.usage.total_tokens


def test_a_background_response_is_polled_and_cancelled(server):
    responses = sdk(server)
    started = responses.create(
        model=server.model, input="Hi", background=True, extra_body={"ignore_eos": True}
    )
    assert started.status in ("queued", "in_progress")
    wait_until(lambda: responses.retrieve(started.id).output_text)
    with pytest.raises(openai.BadRequestError, match="not ended"):
        responses.create(model=server.model, input="More", previous_response_id=started.id)
    assert responses.cancel(started.id) == responses.cancel(started.id) == responses.retrieve(started.id)
    assert responses.retrieve(started.id).status == "cancelled"


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
        ({"input": [{"type": "item_reference"}]}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content"),
        ({"truncation": "auto"}, "truncation"),
        ({"n": 2}, "n"),
    ],
)
def test_what_is_not_supported_is_named(server, body, param):
    response = server.http.post("/v1/responses", json={"input": "Hi", **body})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_the_sdk_resumes_across_the_death_of_the_gateway_and_the_worker(tiny_model, tmp_path):
    with Server(tmp_path, model=tiny_model) as server:
        responses = sdk(server)
        options = {"model": server.model, "input": "Hi", "max_output_tokens": 2000}
        options["extra_body"] = {"seed": 1, "ignore_eos": True}
        pids = [server.pid("worker"), server.pid("gateway")]
        stream = responses.create(background=True, stream=True, **options)
        events = list(islice(stream, 20))
        for pid in pids:
            server.signal(pid)
        with suppress(openai.APIConnectionError):
            for event in stream:
                events.append(event)
        assert events[-1].type == "response.output_text.delta"
        events += responses.retrieve(
            events[0].response.id, stream=True, starting_after=events[-1].sequence_number
        )
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert (
            "".join(getattr(event, "delta", "") for event in events)
            == responses.create(**options).output_text
        )
