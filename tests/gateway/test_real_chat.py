"""The official SDK against SmolLM2."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.checkpoints import SMOL
from tests.support.openai_api import sdk
from tests.support.processes import Server

pytestmark = pytest.mark.slow


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Tokyo"]
    unit: Literal["celsius", "fahrenheit"]


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("smol"), model=SMOL, threads=2) as running:
        yield running


@pytest.fixture
def chat(smol):
    return sdk(smol).chat.completions


def user(text):
    return [{"role": "user", "content": text}]


def test_a_chat_streams(smol, chat):
    (model,) = sdk(smol).models.list()
    stream = chat.create(
        model=model.id,
        messages=user("What is the capital of France?"),
        temperature=0,
        max_tokens=8,
        stream=True,
    )
    text = "".join(chunk.choices[0].delta.content for chunk in stream)
    assert text.startswith("The capital of France is Paris")
    assert f"curl -N {smol.url}/v1/chat/completions" in smol.log


def test_parse_gives_the_object(chat):
    reply = chat.parse(
        model=SMOL, messages=user("The weather in Tokyo, as JSON."), response_format=Weather, temperature=0
    )
    assert reply.choices[0].message.parsed.city == "Tokyo"
    options = {"response_format": {"type": "json_object"}, "temperature": 0, "max_tokens": 100}
    reply = chat.create(model=SMOL, messages=user("Give one name and one age."), **options)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Weather"}}])
def test_a_streamed_tool_call_makes_the_round_trip(chat, choice):
    messages = user("What is the weather in Tokyo?")
    options = {
        "model": SMOL,
        "tools": [openai.pydantic_function_tool(Weather)],
        "temperature": 0,
        "max_tokens": 60,
    }
    with chat.stream(messages=messages, tool_choice=choice, parallel_tool_calls=False, **options) as stream:
        pieces = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        (streamed,) = stream.get_final_completion().choices
    (call,) = streamed.message.tool_calls
    assert streamed.finish_reason == "tool_calls" and len(pieces) > 3 and not streamed.message.content
    assert (call.function.name, call.function.parsed_arguments.city) == ("Weather", "Tokyo")
    (whole,) = chat.create(
        messages=messages, tool_choice=choice, parallel_tool_calls=False, **options
    ).choices
    assert whole.message.tool_calls[0].function.arguments == call.function.arguments

    messages += [streamed.message, {"role": "tool", "tool_call_id": call.id, "content": "It is 31 degrees."}]
    answer = chat.create(messages=messages, tool_choice="none", **options).choices[0].message.content
    assert "31" in answer
