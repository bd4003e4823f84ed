"""Pickling a function so that a fresh interpreter can run it, wherever it was defined."""

from __future__ import annotations

import importlib
import io
import pickle
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import dill

from fastopt.stochastic.errors import describe
from fastopt.stochastic.pools.protocol import encode

modules_lock = threading.RLock()
"""Held while `sys.modules` is altered for a moment."""


def pickled(task: object) -> bytes:
    """The task with all that it refers to: by name what workers can import, and the rest by value.

    Raises:
        TypeError: It holds something that cannot leave this process.
    """
    file = io.BytesIO()
    pickler = _Pickler(file)
    with modules_lock:
        try:
            pickler.dump(task)
        except Exception as error:
            raise TypeError(
                f"the gradient function cannot be sent to workers ({describe(error)}). Let it "
                "make or open that object itself, or use workers=1"
            ) from error
        finally:
            sys.modules.update(pickler.hidden)
    return encode(_Parcel(sorted(pickler.submodules()), file.getvalue()))


class _Parcel:
    """Unpickles as the task, after importing some modules."""

    def __init__(self, modules: list[str], task: bytes) -> None:
        self._contents = (modules, task)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, self._contents


def _unpack(modules: list[str], task: bytes) -> Any:
    for name in modules:
        importlib.import_module(name)
    return dill.loads(task, ignore=True)


class _Pickler(dill.Pickler):  # type: ignore[misc]
    """dill's, with three corrections.

    A module goes by name, where dill would copy any that lies outside site-packages. A function
    from a file that was loaded by its path goes by value, since its name would mean nothing to a
    worker. And a function that says `package.submodule.f` has that submodule imported for it.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL, recurse=True)
        self.hidden: dict[str, ModuleType] = {}
        self._importable: dict[str, bool] = {"__main__": False}
        self._packages: set[str] = set()
        self._names_used: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            if sys.modules.get(value.__name__) is value and self._can_import(value.__name__):
                self._packages.add(value.__name__)
                return importlib.import_module, (value.__name__,)
        elif isinstance(value, CodeType):
            self._names_used.update(value.co_names)
        elif isinstance(value, (FunctionType, type)):
            home = value.__module__
            if home != "__main__" and home in sys.modules and not self._can_import(home):
                # dill copies whatever it fails to find under its own name.
                self.hidden[home] = sys.modules.pop(home)
        return NotImplemented

    def submodules(self) -> Iterator[str]:
        """The loaded submodules that the copied code may reach through the modules that it holds."""
        packages = list(self._packages)
        for package in packages:
            for name in self._names_used:
                submodule = f"{package}.{name}"
                if sys.modules.get(submodule) is not None:
                    packages.append(submodule)
                    yield submodule

    def _can_import(self, module: str) -> bool:
        """Whether importing this name afresh would find what is loaded under it."""
        top = module.partition(".")[0]
        if top not in self._importable:
            loaded = getattr(sys.modules.get(top), "__spec__", None)
            specs = (finder.find_spec(top, None) for finder in sys.meta_path)
            found = next(filter(None, specs), None)
            self._importable[top] = found is not None and (
                loaded is None or loaded.origin == found.origin
            )
        return self._importable[top]
