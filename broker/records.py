"""Reads a stored request, to the point from which a new attempt goes on."""

import json
from typing import NamedTuple

from tokenline.errors import ModelChanged, RequestLost
from tokenline.protocol import codec
from tokenline.protocol.events import Transcript
from tokenline.protocol.request import Job, Request
from tokenline.store.operations import STORED_FORMAT, Record


class Progress(NamedTuple):
    job: Job
    unfinished: dict[int, tuple[int, ...]]
    next_event: int


def read_record(record: Record, fingerprint: str) -> Request | Progress:
    if record.format != STORED_FORMAT:
        raise RequestLost(
            f"The request is stored in format {record.format}; this release reads {STORED_FORMAT}."
        )
    if record.job and record.fingerprint != fingerprint:
        raise ModelChanged("The server's model changed before the request could finish.")
    try:
        if record.job is None:
            return codec.from_json(Request, record.request)
        if len(record.events) != record.event_count:
            raise ValueError("events are missing")
        job = codec.from_json(Job, record.job)
        if job.sampling.reruns:
            return Progress(job, job.fresh_seq_groups(), record.event_count + 1)
        choices = enumerate(Transcript.of(map(json.loads, record.events)).choices)
        unfinished = {index: tuple(choice.token_ids) for index, choice in choices if not choice.finish_reason}
        return Progress(job, unfinished, record.event_count + 1)
    except (ValueError, LookupError) as error:
        raise RequestLost("The request's record or log in Redis is damaged.") from error
