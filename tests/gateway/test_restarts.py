"""An official client, while stages die under it."""

from contextlib import suppress
from itertools import islice

import openai
import pytest

from tests.support.openai_api import sdk


@pytest.mark.slow
def test_the_responses_sdk_resumes_across_the_death_of_the_gateway_and_the_worker(small_cache_server):
    server = small_cache_server
    responses = sdk(server).responses
    options = {"model": server.model, "input": "Hi", "max_output_tokens": 60, "extra_body": {"seed": 1}}
    pids = [server.pid("worker"), server.pid("gateway")]
    with server.steps.held():
        stream = responses.create(background=True, stream=True, **options)
        server.steps.allow(10)
        events = list(islice(stream, 10))
        for pid in pids:
            server.signal(pid)
        with suppress(openai.APIConnectionError):
            for event in stream:
                events.append(event)
        assert events[-1].type == "response.output_text.delta"
        server.wait_until_whole()

    response_id, last_seen = events[0].response.id, events[-1].sequence_number
    events += responses.retrieve(response_id, stream=True, starting_after=last_seen)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].response.usage.output_tokens == 60
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert text == responses.create(**options).output_text
