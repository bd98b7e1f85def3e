"""A flag of llama-server's is refused, with the one to use."""

import pytest

from tokenline.cli.main import parse_arguments
from tokenline.errors import StartupError


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        # argparse would take these two for vLLM's -tp and -cc.
        ("a.gguf -t 8", "-t .* Use --threads"),
        ("a.gguf -c 4096", "-c .* Use --max-total-tokens"),
        ("-hf o/m:Q4_0", "-hf .* Use --model"),
        ("a.gguf --ctx-size=4096", "--ctx-size .* Use --max-total-tokens"),
        ("-m a.gguf -ngl 99 --jinja", "-m, -ngl, --jinja .* Use --model for -m. Remove -ngl, --jinja."),
    ],
)
def test_the_error_names_tokenlines_flag(arguments, advice):
    with pytest.raises(StartupError, match=advice):
        parse_arguments(["serve", *arguments.split()])


def test_vllms_short_flags_still_work():
    assert parse_arguments(["serve", "a.gguf", "-tp", "2"]).tensor_parallel_size == "2"
