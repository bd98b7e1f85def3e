"""The stand-ins for the maths library: right, and with the same bits everywhere."""

import hashlib
import math
import subprocess
from pathlib import Path

import numpy
import pytest

from gpu_workers import portable_math
from gpu_workers.layers.rotary import Llama3Scaling, QueryScaling, RotaryEmbedding, YarnScaling
from gpu_workers.layers.trigonometry import cos_and_sin
from tests.support.programs import program


def test_cosines_and_sines_are_right_at_any_position():
    angles = numpy.concatenate([[0, math.pi / 2, math.pi], numpy.geomspace(1e-9, 4e8, 20_000)])
    cosines, sines = cos_and_sin(angles)
    assert abs(cosines - numpy.cos(angles)).max() < 1e-15 and abs(sines - numpy.sin(angles)).max() < 1e-15
    assert (cosines[0], sines[0]) == (1, 0)


@pytest.mark.parametrize("x", [1e-9, 0.3, 1, 2.0, 77.7, 500])
def test_scalars_agree_with_the_maths_library(x):
    ours = [portable_math.exp(-x), portable_math.log(x), portable_math.power(x, -0.7)]
    assert ours == pytest.approx([math.exp(-x), math.log(x), x**-0.7], rel=1e-15, abs=0)


def test_exact_results_are_exact_and_extreme_ones_raise_nothing():
    assert [portable_math.power(5, exponent) for exponent in (0.0, 1.0, 2.0, -1.0)] == [1, 5, 25, 0.2]
    assert [portable_math.exp(x) for x in (1e30, -1e30, -math.inf)] == [math.inf, 0, 0]
    assert math.isnan(portable_math.exp(math.nan))


def test_tables_of_real_sizes_have_the_same_bits_on_every_host():
    tables = [
        RotaryEmbedding(128, 500000.0, Llama3Scaling(8.0, 8192, 1.0, 4.0)).table(20_000),
        RotaryEmbedding(64, 150000.0, YarnScaling(32.0, 4096, 32, 1, False), 1.3466).table(20_000),
        QueryScaling(0.1, 16384).table(262144),
    ]
    digests = [hashlib.sha256(table.numpy().tobytes()).hexdigest()[:12] for table in tables]
    assert digests == ["d791ba40a4b9", "e7fb970e223b", "05372195cf5d"]


def test_the_portable_paths_arithmetic_is_right_at_its_edges(tmp_path):
    source, native = Path(__file__).with_name("portable_arithmetic.cpp"), "gpu_workers/backends/cpu/native"
    flags = ["-std=c++20", "-O2", "-ffp-contract=off", "-DPATH_PORTABLE", "-DPATH_NAMESPACE=portable"]
    headers = source.parents[2] / native
    subprocess.run([program("c++"), *flags, f"-I{headers}", source, "-o", tmp_path / "check"], check=True)
    subprocess.run([tmp_path / "check"], check=True)
