from dataclasses import replace

import pytest

from gpu_workers.backends.cuda import self_check


@pytest.fixture
def unchecked(monkeypatch):
    """The start-up check has tests of its own, and is slow here."""
    monkeypatch.setattr(self_check, "run", lambda *_: self_check.SelfCheckResult())


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """It would compute every integer twice, for an overflow check that is off."""
    from triton.runtime.interpreter import interpreter_builder

    options = replace(interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter_builder, "options", options)
