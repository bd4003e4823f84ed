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
            f'Install it, or fastopt\'s {extra} extra: from a clone, pip install ".[{extra}]".'
        ) from error
