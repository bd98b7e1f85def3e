import openai
import pytest

from tests.support.checkpoints import BROKEN_TOKEN, FULL_STOP
from tests.support.openai_api import sdk

HELLO = [{"role": "user", "content": "Hello"}]


def test_a_stream_adds_up_to_the_whole_reply(server):
    options = {"model": server.model, "messages": HELLO, "max_completion_tokens": 9, "seed": 1, "n": 2}
    options |= {"logprobs": True, "top_logprobs": 2}
    whole = sdk(server).chat.completions.create(**options)
    with sdk(server).chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        for _ in stream:
            pass
        joined = stream.current_completion_snapshot
    assert joined.usage == whole.usage
    assert whole.choices[0].message.content != whole.choices[1].message.content
    for streamed, plain in zip(joined.choices, whole.choices, strict=True):
        assert (streamed.message.role, streamed.message.content) == ("assistant", plain.message.content)
        assert streamed.logprobs.content == plain.logprobs.content
        assert [len(entry.top_logprobs) for entry in plain.logprobs.content] == [2] * 9


def test_content_may_be_text_parts_and_replies_may_be_sent_back(server):
    def ask(messages):
        return sdk(server).chat.completions.create(
            model=server.model, messages=messages, max_tokens=4, seed=0
        )

    reply = ask(HELLO).choices[0].message
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    assert reply.content and ask(in_parts).choices[0].message == reply
    assert ask([*HELLO, reply.model_dump(), *HELLO]).usage.completion_tokens == 4
    with pytest.raises(openai.BadRequestError) as caught:
        ask([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}])
    assert caught.value.param == "messages[0].content"


def test_the_second_eos_stops_too(server):
    body = {"prompt": "Hi", "logit_bias": {FULL_STOP: 100}, "max_tokens": 3}
    assert server.client.generate(**body)["choices"][0]["token_ids"] == [FULL_STOP]
    assert server.client.generate(**body, ignore_eos=True)["choices"][0]["text"] == "..."


def test_a_failure_after_the_first_token_is_raised(server):
    stream = sdk(server).completions.create(
        model=server.model, prompt="Hi", logit_bias={BROKEN_TOKEN: 100}, stream=True
    )
    assert next(stream).choices[0].finish_reason is None
    with pytest.raises(openai.APIError, match="not finite") as caught:
        next(stream)
    assert caught.value.code == "generation_failed"
