"""Reads a stored request, up to the point from which a new attempt resumes it."""

import zlib
from array import array

from tokenline.errors import RequestLost
from tokenline.protocol import codec
from tokenline.protocol.request import Job, Request
from tokenline.protocol.token_ids import CHOICE_FINISHED, PACKED_TOKEN_BYTES, unpack_token_ids
from tokenline.store.operations import READABLE_FORMATS, ReadTokens, Record, TokenPage

TOKENS_PER_PAGE = 16384

_DAMAGED = "The request's record or log in Redis is damaged."


class ResumeReader:
    """Gathers the tokens that earlier attempts logged, a page at a time."""

    def __init__(self, job: Job, record: Record) -> None:
        self.job = job
        self.fingerprint = record.fingerprint
        self.numerics = record.numerics
        self.next_event = record.event_count + 1
        # Only for a job that reruns.
        self.logged_checksum = 0
        # Event 1 is `accepted`. With no beams, all the others are tokens.
        self._num_logged_tokens = record.event_count - 1
        self.has_output = self._num_logged_tokens > 0
        self.is_complete = not self.has_output
        self._num_read_tokens = 0
        self._unfinished = {seq_group: array("i") for seq_group in job.fresh_seq_groups()}

    def next_read(self, request_id: str, attempt: str) -> ReadTokens:
        offset = self._num_read_tokens * PACKED_TOKEN_BYTES
        return ReadTokens(request_id, attempt, offset, max_bytes=TOKENS_PER_PAGE * PACKED_TOKEN_BYTES)

    def add_page(self, page: TokenPage) -> None:
        self.is_complete = page.is_last
        self._num_read_tokens += len(page.packed) // PACKED_TOKEN_BYTES
        if self.job.sampling.reruns:
            self.logged_checksum = zlib.crc32(page.packed, self.logged_checksum)
            return
        try:
            numbers = unpack_token_ids(page.packed)
            for choice, token_id in zip(numbers[::2], numbers[1::2], strict=True):
                if token_id == CHOICE_FINISHED:
                    del self._unfinished[choice]
                else:
                    self._unfinished[choice].append(token_id)
        except (ValueError, KeyError) as error:
            raise RequestLost(_DAMAGED) from error
        if page.is_last and self._num_read_tokens != self._num_logged_tokens:
            raise RequestLost(_DAMAGED)

    @property
    def num_seqs(self) -> int:
        return len(self._unfinished) * self.job.sampling.beam_width

    def unfinished(self) -> dict[int, bytes]:
        """The logged tokens of each sequence group that has yet to finish."""
        return {seq_group: token_ids.tobytes() for seq_group, token_ids in self._unfinished.items()}


def read_record(record: Record) -> Request | ResumeReader:
    """Gives the request itself if it has not been tokenized yet."""
    if record.format not in READABLE_FORMATS:
        readable = " and ".join(READABLE_FORMATS)
        raise RequestLost(f"The request is stored in format {record.format}; this release reads {readable}.")
    if record.log_length != record.event_count:
        raise RequestLost(_DAMAGED)
    try:
        if record.job is None:
            return codec.from_json(Request, record.request)
        return ResumeReader(codec.from_json(Job, record.job), record)
    except ValueError as error:
        raise RequestLost(_DAMAGED) from error
