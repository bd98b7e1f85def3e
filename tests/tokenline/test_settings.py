import subprocess
import sys

import pytest

from tokenline.cli.main import build_parser
from tokenline.errors import StartupError
from tokenline.runtime.settings import read_settings
from tokenline.supervisor.child import restart_delay


def settings(*arguments, **environment):
    return read_settings(build_parser().parse_args(["serve", *arguments]), environment)


def test_a_flag_wins_over_its_variable_and_children_get_the_same():
    chosen = settings("--port=1", TOKENLINE_PORT="2", TOKENLINE_MAX_QUEUE="3", TOKENLINE_THREADS="")
    assert (chosen.port, chosen.max_queue, chosen.threads) == (1, 3, None)
    assert settings(**chosen.to_environment()) == chosen


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TOKENLINE_WORKERS", "0"),
        ("TOKENLINE_RETENTION", "nan"),
        ("TOKENLINE_REDIS_URL", "localhost"),
        ("TOKENLINE_BROKER_ADDRESS", "udp://127.0.0.1:5555"),
        ("TOKENLINE_API_KEY", "a,,b"),
        ("TOKENLINE_CORS_ALLOW_ORIGIN", "example.com"),
        ("TOKENLINE_GPU_MEMORY_FRACTION", "90"),
        ("TOKENLINE_MODLE", "typo"),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(StartupError, match=name):
        settings(**{name: value})


def test_restarts_back_off():
    assert [restart_delay(failures) for failures in (1, 2, 3, 4, 5000)] == [0, 0.25, 0.5, 1, 10]


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        (
            "gateway.app, broker.service, detokenizer.service, tokenline.supervisor.serve",
            "torch transformers",
        ),
        ("gpu_workers.engine.engine", "zmq pydantic redis fastapi transformers torch"),
        # It imports torch, which takes seconds.
        pytest.param(
            "gpu_workers.loading", "zmq pydantic redis fastapi transformers", marks=pytest.mark.slow
        ),
    ],
)
def test_nothing_heavy_is_imported_unseen(modules, absent):
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not set(absent.split()) & set(loaded.split())
