"""Chooses the stages for one attempt, and writes the message that they get."""

import logging

from broker.compatibility import numerics_change
from broker.models.router import Placement
from broker.peers import Peer, least_loaded
from broker.request_state import RequestState
from broker.resume import ResumeReader
from tokenline.protocol.messages import Assignment, Tokenize
from tokenline.protocol.request import Request
from tokenline.runtime.logs import with_request_id

logger = logging.getLogger(__name__)


def for_tokenizer(
    req_state: RequestState, attempt: str, request: Request, placement: Placement
) -> tuple[list[Peer], Tokenize]:
    tokenizer = least_loaded(placement.text_stages)
    max_sequence_tokens = min(each.max_sequence_tokens for each in placement.workers.peers.worker_statuses())
    return [tokenizer], Tokenize(
        attempt, request, max_sequence_tokens, req_state.id, placement.text.id_on(tokenizer)
    )


def select_worker(
    req_state: RequestState, work: ResumeReader, placement: Placement, kv_cache_id: str, now: float
) -> Peer | None:
    if placement.workers.affinity.must_wait(work.numerics, now):
        return None
    return placement.workers.peers.select_worker(
        work.job.prompts[0],
        req_state.summary.priority,
        work.job.cache_salt,
        is_preferred=lambda peer: numerics_change(work, peer.status) is None,
        kv_cache_id=kv_cache_id,
    )


def for_worker(
    req_state: RequestState, attempt: str, work: ResumeReader, placement: Placement, worker: Peer
) -> tuple[list[Peer], Assignment]:
    detokenizer = least_loaded(placement.text_stages)
    if change := numerics_change(work, worker.status):
        logger.warning(
            "A request goes on with the numerics %s, since no worker has %s; its bits may differ",
            change.new,
            change.old or "those of the release that stored it",
            extra=with_request_id(req_state.id),
        )
    # The detokenizer is told first, so that it is ready for the first token.
    return [detokenizer, worker], Assignment(
        attempt=attempt,
        request_id=req_state.id,
        job=work.job,
        priority=req_state.summary.priority,
        unfinished=work.unfinished(),
        next_event=work.next_event,
        worker=worker.identity,
        detokenizer=detokenizer.identity,
        background=req_state.is_background,
        fingerprint=placement.version,
        numerics=worker.numerics,
        numerics_change=change,
        logged_checksum=work.logged_checksum,
        text_model=placement.text.id_on(detokenizer),
    )
