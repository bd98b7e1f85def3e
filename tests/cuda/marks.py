"""The interpreter is slow, so `make test-all` takes a few cases of each test, and `make check-cuda` all."""

import pytest


def some_of(cases, *always):
    assert set(always) <= set(cases)
    return [pytest.param(case, marks=() if case in always else pytest.mark.exhaustive) for case in cases]
