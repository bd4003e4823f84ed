"""A disk cache for compiled kernels that is safe to share and cannot go stale.

Numba's own has three faults that matter here. It numbers entries through a shared index, so two
processes that compile at once can file one signature's code under another's name. It misses edits
to code that was inlined from another file. And a full disk fails the call.
"""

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

Function = Callable[..., Any]


def cached_on_disk(jit: Callable[[Function], Any], function: Function) -> Any:
    """`jit(function)`, with Numba's choice of folder and its serialisation over our own files.

    This is the one use of the private names of Numba's cache. If they have changed, or no folder is
    writable, the function is compiled on every run.
    """
    try:
        dispatcher = jit(function)
        dispatcher.enable_caching()
        cache = dispatcher._cache
        stem = Path(cache.cache_path, cache._impl.filename_base)
        replacements = {
            "_cache_file": CacheEntries(stem, function.__module__),
            "_guard_against_spurious_io_errors": lambda: contextlib.suppress(Exception),
        }
        for name, replacement in replacements.items():
            getattr(cache, name)  # Setting a name that nothing reads would go unnoticed.
            setattr(cache, name, replacement)
    except Exception:
        return jit(function)
    return dispatcher


class CacheEntries:
    """One file for each signature, named after it, holding a stamp and then the code.

    Whatever `load` or `save` raises counts as a miss.
    """

    def __init__(self, stem: Path, module: str) -> None:
        self._stem = stem
        self._module = module

    def load(self, key: object) -> Any:
        stamp, _, payload = self._path(key).read_bytes().partition(b"\n")
        return pickle.loads(payload) if stamp == _source_stamp(self._module) else None

    def save(self, key: object, data: object) -> None:
        from numba.core.serialize import dumps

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
