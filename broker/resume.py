"""Reads a stored request, up to the point from which a new attempt resumes it."""

import json
from typing import NamedTuple

from tokenline.errors import ModelChanged, RequestLost
from tokenline.protocol import codec
from tokenline.protocol.events import Transcript
from tokenline.protocol.request import Job, Request
from tokenline.store.operations import STORED_FORMAT, Record


class ResumePoint(NamedTuple):
    job: Job
    # The logged tokens of each sequence group that has yet to finish.
    unfinished: dict[int, tuple[int, ...]]
    next_event: int


def read_record(record: Record, fingerprint: str) -> Request | ResumePoint:
    """Gives the request itself if it has not been tokenized yet."""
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
        unfinished = job.fresh_seq_groups() if job.sampling.reruns else _unfinished_choices(record.events)
        return ResumePoint(job, unfinished, next_event=record.event_count + 1)
    except (ValueError, LookupError) as error:
        raise RequestLost("The request's record or log in Redis is damaged.") from error


def _unfinished_choices(events: list[bytes]) -> dict[int, tuple[int, ...]]:
    choices = Transcript.of(map(json.loads, events)).choices
    return {
        index: tuple(choice.token_ids) for index, choice in enumerate(choices) if not choice.finish_reason
    }
