"""A search that starts again is logged only if it first makes the tokens that the log has."""

import json
import zlib
from dataclasses import replace

import pytest

from detokenizer.output_processor import OutputProcessor
from tests.support.toy_model import ToyVocabulary
from tokenline.protocol import messages as wire
from tokenline.protocol.request import Job, SamplingParams

CHANGE = wire.NumericsChange("old", "new")


def attempt(sampling, step, logged=None):
    """The entry that it would append, after the entry `logged`."""
    processor = OutputProcessor({"": ToyVocabulary()})
    job = Job(((1,),), (9,), sampling)
    resume = {"logged_checksum": zlib.crc32(logged.tokens), "numerics_change": CHANGE} if logged else {}
    next_event = 2 + len(logged.events) if logged else 2
    unfinished = dict.fromkeys(job.fresh_seq_groups(), b"")
    processor.receive(wire.Assignment("a", "r", job, 0, unfinished, next_event, "worker", "", **resume))
    processor.receive(step)
    (entry,) = processor.take_append().entries
    return entry


def search(*steps, score=-1.0, ends=False):
    """Each step has the parent and the token of each beam."""
    beam_steps = [
        wire.BeamStep("a", 0, position, tuple(wire.LiveBeam(*beam, score) for beam in beams), ())
        for position, beams in enumerate(steps)
    ]
    if ends:
        last = wire.BeamToken(0, 0, score, (), "stop", score)
        beam_steps.append(wire.BeamStep("a", 0, len(steps), (), (last,)))
    return wire.StepOutput(beams=tuple(beam_steps))


BEAMS = SamplingParams(beam_width=2)
FIRST, SECOND, THIRD = [(0, 1), (0, 2)], [(0, 3), (1, 3)], [(1, 4), (1, 2)]


def test_the_same_beams_with_other_scores_go_on_and_say_so_once():
    logged = attempt(BEAMS, search(FIRST, SECOND))
    entry = attempt(BEAMS, search(FIRST, SECOND, THIRD, score=-1.001, ends=True), logged)
    assert (entry.first, entry.state) == (4, "completed")
    changes = [json.loads(event).get("numerics_changed") for event in entry.events]
    assert changes == [{"from": "old", "to": "new"}, None]


@pytest.mark.parametrize(
    "rerun",
    [
        pytest.param(search(FIRST, [(0, 3), (1, 4)], THIRD, THIRD), id="another token"),
        pytest.param(search(FIRST, [(1, 3), (0, 3)], THIRD, ends=True), id="another parent"),
        pytest.param(search(FIRST, ends=True), id="shorter"),
    ],
)
def test_other_beams_end_the_request_and_log_nothing(rerun):
    entry = attempt(BEAMS, rerun, logged=attempt(BEAMS, search(FIRST, SECOND, THIRD)))
    assert (entry.events, entry.state) == ([], "failed")
    assert json.loads(entry.error)["error"]["code"] == "model_changed"


def candidates(logprob_of_first):
    return wire.StepOutput(
        attempts=("a",) * 4,
        seq_groups=(0, 0, 1, 1),
        positions=(0, 1, 0, 1),
        token_ids=(1, 1, 2, 2),
        logprobs=(logprob_of_first, logprob_of_first, -1.0, -1.0),
        top_logprobs=((),) * 4,
        finish_reasons=(None, "length") * 2,
        ranks=(0,) * 4,
    )


@pytest.mark.parametrize(("logprob", "num_events", "state"), [(-0.9, 1, "completed"), (-1.1, 0, "failed")])
def test_best_of_goes_on_only_with_the_same_winner(logprob, num_events, state):
    sampling = SamplingParams(best_of=2)
    whole = attempt(sampling, candidates(-0.99))
    half = replace(whole, events=whole.events[:1], tokens=whole.tokens[:8])
    entry = attempt(sampling, candidates(logprob), half)
    assert (len(entry.events), entry.state) == (num_events, state)
