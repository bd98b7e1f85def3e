"""Every CPU path still gives the tokens and logprobs that release 4cbf4ae gave, to the bit."""

import json
import struct
from pathlib import Path

import pytest

from tests.support import hashed_models
from tests.support.engines import CPU_BACKENDS, generate, job, load

GOLDEN = Path(__file__).with_name("golden_bits.json")
# Longer than the sliding windows, and no multiple of a block.
PROMPT = [(index * 37 + 5) % hashed_models.VOCABULARY for index in range(53)]
JOBS = {
    "greedy": job(PROMPT, 8, temperature=0),
    "sampled": job(PROMPT[:19], 8, seed=7, temperature=0.9, top_k=100, top_p=0.95, repetition_penalty=1.1),
    "beams": job(PROMPT[:30], 8, beam_width=3, temperature=0),
}


def bits_of(folder, backend):
    """For each mode, its tokens as `id:logprob`, with the logprob's float32 bits in hex."""
    outputs = dict(zip(JOBS, generate(load(folder, backend=backend), list(JOBS.values()))[0], strict=True))
    (outputs["int8"],), _ = generate(load(folder, backend=backend, quantize="int8"), [JOBS["greedy"]])
    return {
        mode: " ".join(f"{token}:{struct.pack('>f', logprob).hex()}" for token, logprob, _ in output)
        for mode, output in outputs.items()
    }


@pytest.mark.parametrize("family", hashed_models.CONFIGS)
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_the_bits_are_those_of_the_release(backend, family, tmp_path):
    folder = hashed_models.write_model(tmp_path, family)
    assert bits_of(folder, backend) == json.loads(GOLDEN.read_text())[backend][family]
