import pytest
import torch

from tests.support import checkpoints
from tests.support.engines import CPU_BACKENDS, generate, job, load, run_to_end

PROMPT = list(range(20, 33))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("beams")
    oracle = checkpoints.variant(folder, "llama")
    return oracle, load(folder, backend="reference"), folder


@pytest.mark.parametrize("width", [2, 5, 16])
@pytest.mark.parametrize("length_penalty", [-0.5, 0.0, 1.0, 2.0])
@pytest.mark.parametrize(
    ("eos", "repetition", "minimum"),
    [((2,), 1.0, 0), (tuple(range(0, 311, 9)), 1.0, 0), (tuple(range(40)), 1.3, 4)],
)
def test_beams_equal_transformers(models, width, length_penalty, eos, repetition, minimum):
    oracle, model, _ = models
    n, options = min(width, 3), {"length_penalty": length_penalty, "repetition_penalty": repetition}
    expected = oracle.generate(
        torch.tensor([PROMPT]),
        num_beams=width,
        num_return_sequences=n,
        max_new_tokens=10,
        min_new_tokens=minimum,
        eos_token_id=list(eos),
        pad_token_id=-1,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    engine = model.make_engine()
    engine.add("r", job(PROMPT, 10, n=n, beam_width=width, stop_token_ids=eos, min_tokens=minimum, **options))
    choices = run_to_end(engine)
    for index, row in enumerate(expected.sequences[:, len(PROMPT) :].tolist()):
        assert [token.token_id for token in choices["r", index]] == [token for token in row if token >= 0]
        assert choices["r", index][-1].score == pytest.approx(
            float(expected.sequences_scores[index]), rel=1e-4
        )


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_beams_and_scores_keep_their_bits_and_match_the_reference(models, backend):
    _, reference, folder = models
    model = load(folder, backend=backend)
    jobs = [
        job(PROMPT, 24, beam_width=4, top_logprobs=2, repetition_penalty=1.2, logit_bias=((7, 1.0),)),
        job(PROMPT * 12, 3, echo=True, temperature=0, top_logprobs=2),
    ]
    alone = [generate(model, [one])[0][0] for one in jobs]
    assert generate(model, jobs, max_num_batched_tokens=7, max_num_seqs=3, num_blocks=11)[0] == alone
    expected = generate(reference, [job(PROMPT, 2, beam_width=4, repetition_penalty=1.2), jobs[1]])[0]
    short = generate(model, [job(PROMPT, 2, beam_width=4, repetition_penalty=1.2)])[0][0]
    for ours, theirs in [(short, expected[0]), (alone[1][1:156], expected[1][1:156])]:
        assert [token for token, _, _ in ours] == [token for token, _, _ in theirs]
        assert [logprob for _, logprob, _ in ours] == pytest.approx(
            [logprob for _, logprob, _ in theirs], abs=0.05
        )
