"""The user's own modules: which they are, and what they hold now.

A worker imports such a module, so that whatever the import opens or registers with other libraries
exists there too. It then overwrites the module's variables with the values that they have here.
"""

import contextlib
import importlib
import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

_DEFAULTS = ("__defaults__", "__kwdefaults__")
_NEVER_SENT = ("__main__", "fastopt", "fastopt_kernels")


class Variable(NamedTuple):
    """A value, and the attributes or keys that lead to it from a module."""

    path: tuple[Any, ...]
    value: Any

    def assign(self, owner: Any) -> None:
        *route, last = self.path
        # The import may not have made the owner, and an enumeration's members are read-only.
        with contextlib.suppress(LookupError, AttributeError, TypeError):
            for key in route:
                owner = (owner if isinstance(owner, dict) else _members(owner))[key]
            if isinstance(owner, dict):
                owner[last] = self.value
            else:
                setattr(owner, last, self.value)


class ImportedModule(NamedTuple):
    """A module that workers import. `code` is its file's, or None for a bare folder."""

    name: str
    code: CodeType | None
    variables: list[Variable]

    def install(self) -> None:
        module = importlib.import_module(self.name)
        if self.code is not None and compiled(module) != self.code:
            raise ImportError(f"the worker's {module.__file__} differs from the caller's")
        for variable in self.variables:
            variable.assign(module)


class CopiedModule(NamedTuple):
    """A module that goes by value. It is installed for the imports inside functions."""

    module: ModuleType

    def install(self) -> None:
        sys.modules[self.module.__name__] = self.module
        package, _, name = self.module.__name__.rpartition(".")
        if package:
            setattr(importlib.import_module(package), name, self.module)


def _is_installed(path: str) -> bool:
    """Whether a file or folder belongs to Python itself or to an installed package."""
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
    return in_packages or Path(path).is_relative_to(sysconfig.get_path("stdlib"))


def is_users(name: str) -> bool:
    """Whether a loaded module is Python source that was not installed, or a folder of such."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None or spec.name != name or name.partition(".")[0] in _NEVER_SENT:
        return False
    if spec.origin is None:
        return any(not _is_installed(folder) for folder in spec.submodule_search_locations or ())
    return bool(spec.origin.endswith(".py")) and not _is_installed(spec.origin)


def is_importable(name: str) -> bool:
    """Whether importing this name afresh would give the code that is loaded under it."""
    package = name.partition(".")[0]
    if package == "__main__":
        return False
    loaded = getattr(sys.modules.get(package), "__spec__", None)
    found = next(filter(None, (finder.find_spec(package, None) for finder in sys.meta_path)), None)
    if found is None or (loaded is not None and loaded.origin != found.origin):
        return False
    return not is_users(name) or _is_as_in_its_file(sys.modules[name])


def compiled(module: Any) -> CodeType | None:
    """The module's file as it is now. None if there is none, or it no longer compiles."""
    try:
        code: CodeType = module.__spec__.loader.get_code(module.__name__)
    except (AttributeError, ImportError, OSError, SyntaxError):
        return None
    return code


def variables(module: ModuleType, sendable: Callable[[Any], bool]) -> Iterator[Variable]:
    """All that a module, its classes and its functions hold. What cannot be sent is left out."""
    opened: set[int] = set()

    def parts(path: tuple[Any, ...], value: Any) -> Iterator[Variable]:
        if sendable(value):
            yield Variable(path, value)
        elif id(value) not in opened:  # One open file must not hold back the settings beside it.
            opened.add(id(value))
            is_record = type(value).__module__ == "types" or is_users(type(value).__module__)
            members = value if isinstance(value, dict) else _members(value) if is_record else {}
            for key, item in list(members.items()):
                if sendable(key):
                    yield from parts((*path, key), item)

    for path, value, is_definition in _contents(module, module.__name__):
        if not is_definition:
            yield from parts(path, value)


def _is_as_in_its_file(module: ModuleType) -> bool:
    """False once the file has been edited, or a function has been defined since the import."""
    if (code := compiled(module)) is None:
        return getattr(module, "__file__", None) is None
    defined = set(_made_on_import(code))
    return all(
        value.__code__ in defined
        for _, value, is_definition in _contents(module, module.__name__)
        if is_definition and type(value) is FunctionType and not hasattr(value, "__wrapped__")
        if value.__code__.co_filename == code.co_filename  # Not so for a dataclass's methods.
    )


def _made_on_import(code: CodeType) -> Iterator[CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield inner
            # A class's body runs at once, and so does the scope of its type parameters.
            if not inner.co_flags & inspect.CO_OPTIMIZED or inner.co_name.startswith("<"):
                yield from _made_on_import(inner)


class _Member(NamedTuple):
    path: tuple[str, ...]
    value: Any
    is_definition: bool


def _contents(owner: Any, module: str, path: tuple[str, ...] = ()) -> Iterator[_Member]:
    """The members of a module, and of each class and function that it defines."""
    if isinstance(owner, FunctionType):
        yield from (_Member((*path, name), getattr(owner, name), False) for name in _DEFAULTS)
    for name, value in _members(owner).items():
        here = (*path, name)
        if _name_of(value) == (module, ".".join(key for key in here if key != "__wrapped__")):
            yield _Member(here, value, True)
            yield from _contents(value, module, here)
        elif not (
            name.startswith("__")
            or inspect.isdatadescriptor(value)
            or value is sys.modules.get(f"{module}.{name}", NotImplemented)
        ):
            yield _Member(here, value, False)


def _members(owner: Any) -> dict[str, Any]:
    if _name_of(owner) and not isinstance(owner, (type, FunctionType)):
        # What else a function's wrapper holds, as Numba's does, is its own business.
        return {"__wrapped__": getattr(owner, "__wrapped__", None)}
    return dict(getattr(owner, "__dict__", {}))


def _name_of(value: Any) -> tuple[str, str] | None:
    try:
        return value.__module__, value.__qualname__
    except Exception:  # Dicts with attributes raise KeyError, and proxies raise anything.
        return None
