"""One set of bits for the CPU paths that share numerics, and what is left of release 4cbf4ae's bits."""

import json
import struct
from pathlib import Path

import pytest

from gpu_workers.backends.cpu.paths import SHARED_NUMERICS, numerics_of
from tests.release.golden_cases import CASES, RELEASE_JOBS, bits_of, recorded, spell
from tests.support import hashed_models
from tests.support.engines import CPU_PATHS, EVERY_CPU_PATH, generate, load

RELEASE = json.loads(Path(__file__).with_name("golden_bits.json").read_text())


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("path", [path for path in EVERY_CPU_PATH if numerics_of(path) == SHARED_NUMERICS])
def test_paths_that_share_numerics_give_the_same_bits(path, case, tmp_path):
    assert bits_of(case, tmp_path, f"cpu-{path}") == recorded()[case]


def tokens_and_logprobs(spelled):
    tokens, logprobs = zip(*(each.split(":") for each in spelled.split()), strict=True)
    return tokens, [struct.unpack(">f", bytes.fromhex(logprob))[0] for logprob in logprobs]


@pytest.mark.parametrize("family", RELEASE["cpu-portable"])
@pytest.mark.parametrize("path", {numerics_of(path): path for path in reversed(CPU_PATHS)}.values())
def test_replies_are_those_of_the_release(path, family, tmp_path):
    folder, backend = hashed_models.write_model(tmp_path, family), f"cpu-{path}"
    outputs = generate(load(folder, backend=backend), list(RELEASE_JOBS.values()))[0]
    outputs += generate(load(folder, backend=backend, quantize="int8"), [RELEASE_JOBS["greedy"]])[0]
    ours = dict(zip([*RELEASE_JOBS, "int8"], map(spell, outputs), strict=True))
    if numerics_of(path) != SHARED_NUMERICS:
        assert ours == RELEASE[backend][family]
        return
    # The shared arithmetic is the one that this path had. The other two differed in their last bits.
    assert ours == RELEASE["cpu-avx512f"][family]
    for changed in ("cpu-avx2", "cpu-portable"):
        for mode, spelled in RELEASE[changed][family].items():
            tokens, logprobs = tokens_and_logprobs(spelled)
            assert tokens_and_logprobs(ours[mode]) == (tokens, pytest.approx(logprobs, abs=0.01))
