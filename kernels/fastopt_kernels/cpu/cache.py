"""A disk cache for compiled kernels that is safe to share and cannot go stale.

Numba's own has three faults that matter here. It numbers entries through a shared index, so two
processes that compile at once can file one signature's code under another's name. It misses edits
to code that was inlined from another file. And a full disk fails the call.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps


class KernelCache(FunctionCache):  # type: ignore[misc]
    """Numba's choice of folder and its serialisation, over our own files."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stem = Path(self.cache_path, self._impl.filename_base)
        self._cache_file = CacheEntries(stem, function.__module__)

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(signature, result)


class CacheEntries:
    """One file for each signature, named after it, holding a stamp and then the code."""

    def __init__(self, stem: Path, module: str) -> None:
        self._stem = stem
        self._module = module

    def load(self, key: object) -> Any:
        try:
            stamp, _, payload = self._path(key).read_bytes().partition(b"\n")
            return pickle.loads(payload) if stamp == _source_stamp(self._module) else None
        except (OSError, EOFError, pickle.UnpicklingError):
            return None

    def save(self, key: object, data: object) -> None:
        path = self._path(key)
        draft = path.with_suffix(f".{uuid.uuid4().hex[:16]}.tmp")
        try:
            draft.write_bytes(_source_stamp(self._module) + b"\n" + dumps(data))
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)

    def _path(self, key: object) -> Path:
        return Path(f"{self._stem}.{hashlib.sha256(repr(key).encode()).hexdigest()[:20]}.nbc")


@functools.cache
def _source_stamp(module: str) -> bytes:
    """A digest of Numba's version, this module, and the kernel modules that it draws on."""
    sources, unread = {module}, [module]
    while unread:
        found = _kernel_imports(unread.pop()) - sources
        sources |= found
        unread += found
    digest = hashlib.sha256(numba.__version__.encode())
    for name in sorted(sources):
        digest.update(_source(name))
    return digest.hexdigest().encode()


@functools.cache
def _kernel_imports(module: str) -> set[str]:
    """The kernel modules that a module imports from at its top level."""
    names = set()
    for node in ast.parse(_source(module)).body:
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith("fastopt_kernels"):
            names |= {str(node.module), *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names & sys.modules.keys()


def _source(module: str) -> bytes:
    return Path(str(sys.modules[module].__file__)).read_bytes()
