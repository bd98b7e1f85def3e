"""Finds the programs that scripts/install-test-tools provides."""

import os
import shutil
import sys

import pytest


def require(condition, what):
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this test needs {what}")
    return condition


def program(name):
    return require(shutil.which(name, path=f"{sys.prefix}/tools/bin:{os.environ['PATH']}:/usr/sbin"), name)
