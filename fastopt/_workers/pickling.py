"""Pickling a function so that a fresh interpreter can run it, wherever it was defined.

This uses cloudpickle and not pathos's dill, which copies local modules, cannot copy a script's
enumerations, drops a named tuple's methods, and gives a generic class's subclass the wrong bases.
"""

from __future__ import annotations

import dis
import functools
import inspect
import io
import marshal
import os
import sys
import threading
from contextlib import ExitStack
from types import CodeType, FunctionType, ModuleType
from typing import Any, BinaryIO

import cloudpickle
import numpy as np

from fastopt._workers.errors import UnsendableError, describe
from fastopt._workers.user_modules import (
    CopiedModule,
    ImportedModule,
    compiled,
    is_importable,
    is_users,
    variables,
)

# `from numpy.random import randn` captures a global generator, as a SciPy distribution does. It
# must stand for the worker's own, which `seed_globals` seeds, and not for a copy.
_WORKERS_OWN = {
    "os": "environ",
    "random": "_inst",
    "numpy.random.mtrand": "_rand",
    "torch": "default_generator",
}
_LOCKS = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}
_CACHED_FUNCTION = type(functools.cache(print))

_registry_lock = threading.RLock()


def pickled_with_modules(task: object) -> tuple[bytes, set[str]]:
    """A `Parcel`'s pickles and packages. What workers can import goes by name, the rest by value.

    Raises:
        UnsendableError: The task holds something that cannot leave this process.
    """
    file = io.BytesIO()
    with _registry_lock, ExitStack() as undo:
        reach = _Reach(undo)
        sendable = functools.partial(_is_sendable, reach)
        # With one pickler, an object that both the task and a module hold arrives as one object.
        pickler = _Pickler(file, reach)
        try:
            pickler.dump(task)
        except Exception as error:
            raise UnsendableError(
                f"the gradient function cannot be sent to workers ({describe(error)}). Let it "
                "make or open that object itself, or use workers=1"
            ) from error
        while name := reach.next_module():
            module = sys.modules[name]
            if reach.is_imported(name):
                pickler.dump(ImportedModule(name, compiled(module), [*variables(module, sendable)]))
            elif sendable(module):
                pickler.dump(CopiedModule(module))
        pickler.dump(None)
    return file.getvalue(), {name.partition(".")[0] for name in reach.modules}


def _is_sendable(reach: _Reach, value: object) -> bool:
    if isinstance(value, np.memmap):  # It may be larger than the memory.
        return False
    with open(os.devnull, "wb") as nowhere:
        try:
            _Pickler(nowhere, reach).dump(value)
        except Exception:
            return False
    return True


class _Reach:
    """What a task has been found to refer to.

    Attributes:
        modules: Those of the user's that `next_module` has given.
        whole_arrays: By id, the arrays of which every element is sent.
    """

    def __init__(self, undo: ExitStack) -> None:
        self.modules: set[str] = set()
        self.whole_arrays: dict[int, Any] = {}
        self._undo = undo
        self._packages: set[str] = set()
        self._names: set[str] = set()
        self._imported = dict.fromkeys(cloudpickle.list_registry_pickle_by_value(), False)

    def is_imported(self, name: str | None) -> bool:
        """Whether workers will import this module. If not, cloudpickle is told to copy from it."""
        module = sys.modules.get(name or "")  # Generated code may have no module.
        if name is None or name == "__main__" or getattr(module, "__name__", None) != name:
            return False
        if name not in self._imported:
            self._imported[name] = is_importable(name)
            if not self._imported[name]:
                cloudpickle.register_pickle_by_value(module)
                self._undo.callback(cloudpickle.unregister_pickle_by_value, module)
        return self._imported[name]

    def note_module(self, name: str) -> None:
        self._packages.add(name.partition(".")[0])
        self._names.update(name.split("."))

    def note_code(self, code: CodeType) -> None:
        """It may import a module when it runs, or reach one as an attribute of its package."""
        self._names.update(code.co_names)
        for instruction in dis.get_instructions(code):
            if instruction.opname == "IMPORT_NAME":
                self.note_module(instruction.argval)
            elif isinstance(instruction.argval, CodeType):
                self.note_code(instruction.argval)

    def next_module(self) -> str | None:
        """One more of the user's modules whose whole name has been noted, packages first."""
        for name in sorted(sys.modules.keys() - self.modules):
            package, *rest = name.split(".")
            if package in self._packages and self._names.issuperset(rest) and is_users(name):
                self.modules.add(name)
                return name
        return None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle's, which also copes with what research scripts tend to hold."""

    def __init__(self, file: BinaryIO, reach: _Reach) -> None:
        super().__init__(file)
        self._reach = reach
        self._workers_own = {
            id(getattr(sys.modules[home], name)): (sys.modules[home], name)
            for home, name in _WORKERS_OWN.items()
            if hasattr(sys.modules.get(home), name)
        }

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._workers_own:
            return getattr, self._workers_own[id(value)]
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, which tracebacks need.
            self._reach.note_code(value)
            return marshal.loads, (marshal.dumps(value),)
        if type(value) in _LOCKS:
            return _new_lock, (_LOCKS[type(value)],)
        if type(value) is np.ndarray:
            return self._reduce_array(value)
        if type(value) is getattr(sys.modules.get("torch"), "Tensor", None):
            return _reduce_tensor(value)
        if isinstance(value, (FunctionType, type, ModuleType, _CACHED_FUNCTION)):
            return self._reduce_named(value)
        if callable(value) and (function := inspect.getattr_static(value, "py_func", None)):
            # Numba pickles its functions itself, which would hide the modules that they use.
            for used in inspect.getclosurevars(function).globals.values():
                if isinstance(used, ModuleType):
                    self._reach.note_module(used.__name__)
        return NotImplemented

    def _reduce_named(self, value: Any) -> Any:
        home = value.__name__ if isinstance(value, ModuleType) else value.__module__
        imported = self._reach.is_imported(home)
        if type(value) is _CACHED_FUNCTION and (not imported or "<" in value.__qualname__):
            return _cached, (value.__wrapped__, value.cache_parameters())
        reduction = super().reducer_override(value)
        if imported and reduction is NotImplemented:
            self._reach.note_module(home)
        return reduction

    def _reduce_array(self, array: Any) -> Any:
        """Keep a view tied to its array, if that is sent too: the task may write through either."""
        base = array.base if type(array.base) is np.ndarray else array
        if array.nbytes == base.nbytes:
            self._reach.whole_arrays[id(base)] = base
        tied = base is not array and id(base) in self._reach.whole_arrays
        if not (tied and array.size and base.flags.c_contiguous) or base.dtype.hasobject:
            return NotImplemented
        offset = array.ctypes.data - base.ctypes.data
        return np.ndarray, (array.shape, array.dtype, base, offset, array.strides)


def _reduce_tensor(tensor: Any) -> Any:
    """Keep a view tied to its tensor. PyTorch would send a copy of the whole with each view."""
    base = getattr(tensor, "_base", None)
    if base is None or base.layout != tensor.layout or tensor.is_conj() or tensor.is_neg():
        return NotImplemented
    # Assigning to `.data` parts the two.
    traits = {(t.untyped_storage().data_ptr(), t.dtype, t.requires_grad) for t in (base, tensor)}
    if len(traits) > 1:
        return NotImplemented
    return _tensor_view, (base, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())


def _tensor_view(base: Any, *layout: Any) -> Any:
    return base.as_strided(*layout)


def _new_lock(kind: str) -> Any:
    return getattr(threading, kind)()


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
