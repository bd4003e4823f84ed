"""Pickling a function so that a fresh interpreter can run it, wherever it was defined.

This uses cloudpickle and not pathos's dill, which copies local modules, cannot copy a script's
enumerations, drops a named tuple's methods, and gives a generic class's subclass the wrong bases.
"""

from __future__ import annotations

import functools
import io
import marshal
import sys
import threading
from contextlib import ExitStack
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from fastopt._workers.errors import describe

_GLOBAL_GENERATORS = {
    "random": "_inst",
    "numpy.random.mtrand": "_rand",
    "torch": "default_generator",
}
_LOCKS = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}
_CACHED_FUNCTION = type(functools.cache(print))

_registry_lock = threading.RLock()


def pickled(task: object) -> bytes:
    """The task with all that it refers to: by name what workers can import, and the rest by value.

    Raises:
        TypeError: It holds something that cannot leave this process.
    """
    file = io.BytesIO()
    with _registry_lock, ExitStack() as undo:
        try:
            _Pickler(file, undo).dump(task)
        except Exception as error:
            raise TypeError(
                f"the gradient function cannot be sent to workers ({describe(error)}). Let it "
                "make or open that object itself, or use workers=1"
            ) from error
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle's, which also copes with what research scripts tend to hold."""

    def __init__(self, file: io.BytesIO, undo: ExitStack) -> None:
        super().__init__(file)
        self._undo = undo
        self._modules_seen = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        self._global_generators = {
            id(getattr(sys.modules[home], name)): (sys.modules[home], name)
            for home, name in _GLOBAL_GENERATORS.items()
            if hasattr(sys.modules.get(home), name)
        }

    def reducer_override(self, value: Any) -> Any:
        # `from numpy.random import randn` captures a global generator, as a SciPy distribution
        # does. It must stand for the worker's own, which `seed_globals` seeds, and not for a copy.
        if id(value) in self._global_generators:
            return getattr, self._global_generators[id(value)]
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        if type(value) in _LOCKS:
            return _new_lock, (_LOCKS[type(value)],)
        if type(value) is _CACHED_FUNCTION and not _has_a_name(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, (FunctionType, type)):
            self._copy_unless_importable(value.__module__)
        elif isinstance(value, ModuleType):
            self._copy_unless_importable(value.__name__)
        return super().reducer_override(value)

    def _copy_unless_importable(self, name: str | None) -> None:
        """The name of a file that was loaded by its path would mean nothing to a worker."""
        if name is None or name in self._modules_seen:  # Generated code may have no module.
            return
        self._modules_seen.add(name)
        module = sys.modules.get(name)
        if getattr(module, "__name__", None) == name and not _importable(name):
            cloudpickle.register_pickle_by_value(module)
            self._undo.callback(cloudpickle.unregister_pickle_by_value, module)


def _importable(module: str) -> bool:
    """Whether importing this name afresh would find the package that is loaded under it."""
    package = module.partition(".")[0]
    if package == "__main__":
        return False
    loaded = getattr(sys.modules.get(package), "__spec__", None)
    found = next(filter(None, (finder.find_spec(package, None) for finder in sys.meta_path)), None)
    return found is not None and (loaded is None or loaded.origin == found.origin)


def _has_a_name(function: Any) -> bool:
    module = function.__module__
    return "<" not in function.__qualname__ and module is not None and _importable(module)


def _new_lock(kind: str) -> Any:
    return getattr(threading, kind)()


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
