"""Libraries' settings that change what a function computes, and that workers must share."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from fastopt import _backend


class _Setting(NamedTuple):
    """`read` and `write` are given the library, and deal in values that do not refer to it."""

    library: str
    default: Any
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]
    per_thread: bool = False


def _jax(name: str, default: Any) -> _Setting:
    return _Setting(
        "jax",
        default,
        lambda jax: getattr(jax.config, name, default),
        lambda jax, value: jax.config.update(name, value),
    )


def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _autocast(torch: Any) -> tuple[bool, str]:
    return torch.is_autocast_enabled("cpu"), _dtype_name(torch.get_autocast_dtype("cpu"))


def _set_autocast(torch: Any, value: tuple[bool, str]) -> None:
    torch.set_autocast_enabled("cpu", value[0])
    torch.set_autocast_dtype("cpu", getattr(torch, value[1]))


_SETTINGS = (
    _Setting(
        "numpy",
        None,
        # A handler for "call" or "log" would stay behind.
        lambda np: {kind: how for kind, how in np.geterr().items() if how not in ("call", "log")},
        lambda np, modes: np.seterr(**modes),
        per_thread=True,
    ),
    _Setting(
        _backend.__name__,
        "auto",
        lambda backend: backend._requested.get(),
        lambda backend, name: backend._requested.set(name),
        per_thread=True,
    ),
    _Setting(
        "torch",
        "float32",
        lambda torch: _dtype_name(torch.get_default_dtype()),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
    ),
    _Setting(
        "torch",
        True,
        lambda torch: torch.is_grad_enabled(),
        lambda torch, enabled: torch.set_grad_enabled(enabled),
        per_thread=True,
    ),
    _Setting("torch", (False, "bfloat16"), _autocast, _set_autocast, per_thread=True),
    _jax("jax_enable_x64", False),
    _jax("jax_default_matmul_precision", None),
    _jax("jax_default_prng_impl", "threefry2x32"),
    _jax("jax_threefry_partitionable", True),
)


def current_settings() -> dict[int, Any]:
    """This thread's values, for the libraries that are loaded."""
    return {
        index: setting.read(sys.modules[setting.library])
        for index, setting in enumerate(_SETTINGS)
        if sys.modules.get(setting.library) is not None
    }


@contextmanager
def settings_applied(values: Mapping[int, Any], at_end: ExitStack) -> Iterator[None]:
    """Take on another process's settings. Those that threads share are put back by `at_end`."""
    with ExitStack() as after_block:
        for index, value in values.items():
            name, default, read, write, per_thread = _SETTINGS[index]
            if name not in sys.modules and (value == default or not importlib.util.find_spec(name)):
                continue  # Loading a library can take seconds, and the task may not use it.
            library = importlib.import_module(name)
            if (before := read(library)) != value:
                (after_block if per_thread else at_end).callback(write, library, before)
                write(library, value)
        yield
