"""What replies make of a log's `accepted` event."""

import asyncio
import json

from gateway.http.accepted import parse_event
from gateway.http.long_json import JsonTemplate
from tests.gateway.replayed_logs import ReplayedService, accepted, done, token
from tokenline.protocol.events import accepted_event
from tokenline.protocol.request import Job, SamplingParams

HEADER = "x-tokenline-fingerprint"
JOB = Job(((1,),), (9,), SamplingParams())


def complete(log, **body):
    return asyncio.run(ReplayedService(log).call("POST /v1/completions", {"prompt": "a", **body}))


def test_long_prompts_pass_through_unparsed_in_small_chunks():
    job = Job((tuple(range(200_000)), (7,)), (9, 9), SamplingParams(return_token_ids=True))
    data = accepted_event(job, 0, "fp").encode()
    chunks = list(JsonTemplate.of(parse_event(data)).chunks())
    assert b"".join(chunks) == data and max(map(len, chunks)) <= 64 << 10


def test_a_log_with_no_fingerprint_or_cached_tokens_promises_neither():
    reply = complete([accepted(), token(finish_reason="length"), done()])
    assert HEADER not in reply.headers and "system_fingerprint" not in reply.json()
    assert "prompt_tokens_details" not in reply.json()["usage"]


def test_a_reply_that_moved_to_other_numerics_loses_its_fingerprint_or_says_so():
    change = {"from": "a", "to": "b"}
    log = [
        accepted_event(JOB, 0, "fp").encode(),
        token(finish_reason="length", numerics_changed=change),
        done(),
    ]
    reply = complete(log)
    assert HEADER not in reply.headers and "system_fingerprint" not in reply.json()
    assert json.loads(complete(log, stream=True).frames()[0])["numerics_changed"] == change
