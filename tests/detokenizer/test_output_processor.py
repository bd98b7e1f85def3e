"""However much one attempt has to log, a turn does a bounded amount of it, and no other waits."""

import json
import tempfile
import tracemalloc
from itertools import count

import pytest

from detokenizer.incremental_detokenizer import IncrementalDetokenizer
from detokenizer.output_processor import MAX_UNITS_PER_APPEND, THROTTLE_ABOVE, OutputProcessor
from tests.support.engine_runs import lines_run
from tests.support.toy_model import ToyVocabulary
from tokenline.protocol import messages as wire
from tokenline.protocol.request import Job, SamplingParams
from tokenline.protocol.token_ids import pack_token_ids

TOP_LOGPROBS = tuple((token % 11, -1.0) for token in range(20))


class Detokenizer:
    def __init__(self):
        self.processor = OutputProcessor({"": ToyVocabulary()})
        self.entries = []

    def assign(self, attempt, num_prompts=1, logged=(), **sampling):
        job = Job(((1,),) * num_prompts, (10**6,) * num_prompts, SamplingParams(**sampling))
        unfinished = dict.fromkeys(job.fresh_seq_groups(), pack_token_ids(logged))
        next_event = 2 + len(logged) * len(unfinished)
        self.processor.receive(
            wire.Assignment(attempt, attempt, job, 0, unfinished, next_event, "worker", "")
        )

    def send(self, attempt, seq_group, positions, finishes=True, logprob=-1.0, top_logprobs=()):
        size = len(positions)
        step = wire.StepOutput(
            attempts=(attempt,) * size,
            seq_groups=(seq_group,) * size,
            positions=tuple(positions),
            token_ids=(1,) * size,
            logprobs=(logprob,) * size,
            top_logprobs=(top_logprobs,) * size,
            finish_reasons=(None,) * (size - 1) + ("length" if finishes else None,),
            ranks=(0,) * size,
        )
        self.processor.receive(step)

    def turn(self):
        append = self.processor.take_append()
        entries = append.entries if append else []
        if append:
            self.processor.on_append_result(append, [True] * len(entries))
        self.entries += entries
        return entries

    def drain(self):
        while self.processor.has_work:
            self.turn()

    def events(self, attempt):
        return [json.loads(data) for entry in self.entries if entry.id == attempt for data in entry.events]


@pytest.fixture
def detokenizer():
    return Detokenizer()


def test_a_flood_of_events_is_logged_in_pages_with_a_bystander_in_each(detokenizer):
    detokenizer.assign("flood", num_prompts=100)
    detokenizer.assign("bystander")
    for seq_group in range(100):
        detokenizer.send("flood", seq_group, range(200))
    for position in count():
        detokenizer.send("bystander", 0, [position], finishes=False)
        entries = {entry.id: entry for entry in detokenizer.turn()}
        assert sum(len(entry.events) for entry in entries.values()) <= MAX_UNITS_PER_APPEND
        assert len(entries["bystander"].events) == 1
        if "flood" in entries and entries["flood"].state:
            break
    assert [event["choice"] for event in detokenizer.events("flood")] == list(range(100)) * 200


def flood(detokenizer, size):
    detokenizer.assign("a", num_prompts=2, top_logprobs=20)
    for seq_group in range(2):
        detokenizer.send("a", seq_group, range(size), top_logprobs=TOP_LOGPROBS)


def recovery(detokenizer, size):
    detokenizer.assign("a", logged=[1] * size, stop=("zz",))
    detokenizer.send("a", 0, [size])


def best_of(detokenizer, size):
    detokenizer.assign("a", best_of=2)
    for seq_group in range(2):
        detokenizer.send("a", seq_group, range(size))


def last_beam_step(detokenizer, size):
    detokenizer.assign("a", beam_width=2)
    tokens = [wire.BeamToken(0, 1, -1.0, (), None, None)] * size + [
        wire.BeamToken(0, 1, -1.0, (), "length", -1)
    ]
    detokenizer.processor.receive(wire.StepOutput(beams=(wire.BeamStep("a", 0, 0, (), tuple(tokens)),)))


@pytest.mark.parametrize(
    ("load", "size"), [(flood, 200), (recovery, 1200), (best_of, 1200), (last_beam_step, 1200)]
)
def test_the_longest_turn_does_not_grow_with_a_request(load, size):
    def longest_turn(size):
        detokenizer = Detokenizer()
        load(detokenizer, size)
        turns = []
        while detokenizer.processor.has_work:
            turns.append(lines_run(detokenizer.turn))
        assert detokenizer.entries[-1].state == "completed"
        return max(turns)

    assert longest_turn(5 * size) < 1.5 * longest_turn(size)


def test_events_that_wait_for_their_turn_are_not_kept_in_memory_but_count_against_the_budget(detokenizer):
    detokenizer.assign("a", num_prompts=2, top_logprobs=20)
    tracemalloc.start()
    for start in range(0, 12_000, 100):
        detokenizer.send("a", 1, range(start, start + 100), finishes=False, top_logprobs=TOP_LOGPROBS)
        detokenizer.drain()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 500_000
    assert not detokenizer.events("a") and detokenizer.entries[-1].waiting_bytes > 2_000_000


def test_a_temporary_folder_that_cannot_be_written_fails_only_the_request_that_needs_it(
    detokenizer, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", "/nonexistent")
    detokenizer.assign("a", num_prompts=2, top_logprobs=20)
    detokenizer.assign("bystander")
    detokenizer.send("a", 1, range(5000), top_logprobs=TOP_LOGPROBS)
    detokenizer.drain()
    detokenizer.send("bystander", 0, range(3))
    detokenizer.drain()
    assert [(entry.id, entry.state) for entry in detokenizer.entries] == [
        ("a", "failed"),
        ("bystander", "completed"),
    ]


def test_best_of_keeps_the_best_of_each_prompt(detokenizer):
    detokenizer.assign("a", num_prompts=2, best_of=3, n=2)
    for seq_group, logprob in enumerate([-3.0, -1.0, -2.0, -4.0, -6.0, -5.0]):
        detokenizer.send("a", seq_group, range(40 + seq_group), logprob=logprob)
    detokenizer.drain()
    scores = {event["choice"]: event["score"] for event in detokenizer.events("a") if "score" in event}
    assert scores == {0: -1, 1: -2, 2: -4, 3: -5} and len(detokenizer.events("a")) == 41 + 42 + 43 + 45


def test_a_worker_that_runs_ahead_is_throttled_for_that_attempt_until_it_is_caught_up(detokenizer):
    detokenizer.assign("a")
    detokenizer.send("a", 0, range(THROTTLE_ABOVE), finishes=False)
    assert not detokenizer.processor.outbox
    detokenizer.send("a", 0, [THROTTLE_ABOVE], finishes=False)
    detokenizer.drain()
    assert detokenizer.processor.outbox == [("worker", wire.Throttle("a", on)) for on in (True, False)]


def test_a_failure_comes_after_the_tokens_before_it(detokenizer):
    detokenizer.assign("a")
    detokenizer.send("a", 0, range(3000), finishes=False)
    detokenizer.processor.receive(wire.Failed("a", wire.ErrorRecord("generation_failed", "No.")))
    detokenizer.drain()
    assert len(detokenizer.events("a")) == 3000 and detokenizer.entries[-1].state == "failed"


def test_stop_strings_that_almost_match_cost_no_more_than_others():
    def cost(stop_strings):
        stream = IncrementalDetokenizer(stop_strings)
        return lines_run(lambda: [stream.update(b"aaaa", is_last=False) for _ in range(600)])

    almost = ["a" * length + "b" * (1024 - length) for length in range(1, 1024, 16)]
    assert cost(almost) < 2 * cost(["z"])
