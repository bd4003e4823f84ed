"""Optional packages: their tests skip on a developer's machine, and fail in CI."""

import importlib
import os

import pytest


def unavailable(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(f"{reason}, and CI must run every test")
    pytest.skip(reason, allow_module_level=True)


def need(module):
    try:
        return importlib.import_module(module)
    except ImportError as error:
        unavailable(f"{module} cannot be imported ({error})")
