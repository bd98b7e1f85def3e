"""The clients of TGI and Triton, on a real model. `make test-clients` runs this file."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.checkpoints import SMOL
from tests.support.processes import Server

CLIENTS = Path(os.environ["CLIENTS"])
TEXT_GENERATION = """
import sys, text_generation
client, prompt = text_generation.Client(sys.argv[1]), "The capital of France is"
whole = client.generate(prompt, max_new_tokens=3, decoder_input_details=True, top_n_tokens=2)
*_, last = client.generate_stream(prompt, max_new_tokens=3)
assert whole.generated_text == last.generated_text and len(whole.details.prefill) == 5
assert len(client.generate("Hi", do_sample=True, best_of=2, max_new_tokens=3).details.best_of_sequences) == 1
try:
    list(client.generate_stream("Hi", max_new_tokens=10**6))
except text_generation.errors.ValidationError:
    print(whole.generated_text)
"""
PERF_ANALYZER = (
    "-m ensemble -i grpc --shape bad_words:1 --shape max_tokens:1 "
    "--shape stop_words:1 --shape text_input:1 --streaming"
)


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    # The command names no address, so the server has to be on Triton's own port.
    with Server(tmp_path_factory.mktemp("smol"), model=SMOL, threads=2, grpc_port=8001) as running:
        yield running


def test_text_generation(smol):
    result = subprocess.run(
        [CLIENTS / "tgi/bin/python", "-c", TEXT_GENERATION, smol.url], capture_output=True, text=True
    )
    assert "Paris" in result.stdout, result.stderr


def test_perf_analyzer_prints_a_throughput(smol):
    (libraries,) = CLIENTS.glob("triton/lib/*/site-packages/nvidia/cuda_runtime/lib")
    result = subprocess.run(
        [CLIENTS / "triton/bin/perf_analyzer", *PERF_ANALYZER.split()],
        env=os.environ | {"LD_LIBRARY_PATH": str(libraries)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert float(re.search(r"Throughput: ([\d.]+) infer/sec", result.stdout)[1]) > 0
