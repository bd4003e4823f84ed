"""A user's function with all that it holds, to be copied within this process."""

from __future__ import annotations

import io
import math
import pickle
import random
import sys
import threading
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from fastopt._intake import is_array
from fastopt.stochastic.sampler import Gradient

# Classes are among these since cloudpickle would write a copy's attributes over the original's.
_SHARED = (type, ModuleType, random.SystemRandom, type(threading.Lock()), type(threading.RLock()))


class FunctionSnapshot:
    """A function as it is now, with its closure, its attributes and the globals that it uses.

    Args:
        largest: Arrays with more elements are taken for data, and are not copied.

    Attributes:
        shared: By id, the objects that every copy shares with the original.
        error: Why it cannot be copied, or None.
    """

    def __init__(self, function: Gradient, largest: int) -> None:
        import cloudpickle

        self.function, self.largest = function, largest
        self.shared: dict[int, Any] = {}
        self.error: Exception | None = None
        generators: dict[int, Any] = {}
        generator_types, global_generators = _generators()

        def persistent_id(_: object, value: Any) -> int | None:
            if id(value) in global_generators or _is_shared(value, largest):
                self.shared[id(value)] = value
                return id(value)
            if isinstance(value, generator_types):
                generators[id(value)] = value
            return None

        file = io.BytesIO()
        pickler = type("Pickler", (cloudpickle.Pickler,), {"persistent_id": persistent_id})(file)
        try:
            pickler.dump(function)
            pickler.dump(list(generators.values()))
        except Exception as error:
            self.error = error
        self._pickled = file.getvalue()

    def copy(self, seed: Sequence[int] | None = None) -> Gradient:
        """A new copy. With a seed, the generators that it holds draw numbers of their own."""
        if self.error is not None:
            raise self.error
        unpickler = _Unpickler(self._pickled, self.shared)
        function: Gradient = unpickler.load()
        generators = [] if seed is None else unpickler.load()
        if generators:
            words = np.random.SeedSequence(seed).generate_state(len(generators)).tolist()
            for generator, word in zip(generators, words, strict=True):
                _reseed(generator, word)
        return function


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, shared: dict[int, Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._shared = shared

    def persistent_load(self, key: int) -> Any:
        return self._shared[key]


def _is_shared(value: Any, largest: int) -> bool:
    if isinstance(value, _SHARED):
        return True
    if is_array(type(value)):
        return bool(math.prod(value.shape) > largest)
    # A function under `jit` or `cache`, whose copy would compile or compute it all again.
    wraps = callable(value) and "__wrapped__" in getattr(value, "__dict__", ())
    return wraps and not isinstance(value, FunctionType)


def _generators() -> tuple[tuple[type, ...], set[int]]:
    """The types of generators, and the ids of the global ones, which `seed_globals` seeds."""
    types: list[type] = [np.random.BitGenerator, random.Random]
    own: Any = (np.random.rand, random.random)
    everyones = [method.__self__ for method in own]
    if torch := sys.modules.get("torch"):
        types.append(torch.Generator)
        everyones.append(torch.default_generator)
    return tuple(types), set(map(id, everyones))


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)
