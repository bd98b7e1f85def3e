"""Finds the programs that scripts/install-test-tools provides."""

import os
import shutil
import sys

import pytest


def require(condition, what):
    """Skips the test without it, except in CI, where nothing may be skipped unnoticed."""
    if condition:
        return condition
    if os.environ.get("CI"):
        pytest.fail(f"this test needs {what}")
    pytest.skip(f"this test needs {what}")


def program(name):
    search_path = f"{sys.prefix}/tools/bin:{os.environ['PATH']}:/usr/sbin"
    return require(shutil.which(name, path=search_path), name)
