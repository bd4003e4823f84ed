"""Optional packages, imported on first use."""

from __future__ import annotations

import importlib
from typing import Any


def import_extra(module: str, *, extra: str, purpose: str) -> Any:
    """Import `module`, or say which of fastopt's extras `purpose` needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module.partition('.')[0]}, which cannot be imported ({error}). "
            f'Install fastopt\'s {extra} extra: pip install ".[{extra}]" in its checkout.'
        ) from error
