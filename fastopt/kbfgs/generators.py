"""The replay of random generators, so that both passes of a step see the same dropout masks."""

import random
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np


class _Accessors(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


class Replay:
    """Notes where the global generators and these others stand, to go back there once."""

    def __init__(self, others: Iterable[Any], device: int | None) -> None:
        if not isinstance(others, Iterable):
            raise TypeError(f"generators must be a list, got {type(others).__name__}")
        generators = map(_accessors, [*_global_generators(device), *others])
        self._starts = [(generator, generator.get_state()) for generator in generators]
        self._ends: list[tuple[_Accessors, Any]] = []

    def rewind(self) -> None:
        # All are read before any is set, since one generator may be listed twice.
        ends = [generator.get_state() for generator, _ in self._starts]
        for (generator, start), end in zip(self._starts, ends, strict=True):
            if not _are_equal(start, end):  # Setting NumPy's global state is slow.
                self._ends.append((generator, end))
                generator.set_state(start)

    def resume(self) -> None:
        """Put them where `rewind` found them."""
        for generator, end in self._ends:
            generator.set_state(end)


def _global_generators(device: int | None) -> list[Any]:
    """Those of Python, NumPy and, if it is in use, PyTorch."""
    generators: list[Any] = [random, np.random]
    if torch := sys.modules.get("torch"):
        generators.append(torch.default_generator)
        if device is not None and torch.cuda.is_initialized():
            generators.append(torch.cuda.default_generators[device])
    return generators


def _accessors(generator: Any) -> _Accessors:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return _Accessors(partial(getattr, bits, "state"), partial(setattr, bits, "state"))
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return _Accessors(partial(generator.get_state, legacy=False), generator.set_state)
    if generator is random or isinstance(generator, random.Random):
        return _Accessors(generator.getstate, generator.setstate)
    if (torch := sys.modules.get("torch")) and isinstance(generator, torch.Generator):
        return _Accessors(generator.get_state, generator.set_state)
    raise TypeError(
        "generators must hold random generators of NumPy, PyTorch or Python; "
        f"got {type(generator).__name__}"
    )


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return all(_are_equal(first[key], second[key]) for key in first)
    return bool((first == second).all() if hasattr(first, "shape") else first == second)
