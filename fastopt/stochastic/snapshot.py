"""A user's function with all that it holds, to be copied within this process."""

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

from fastopt._intake import is_array, is_tensor
from fastopt.stochastic.sampler import Gradient

Span = tuple[int, int]  # Addresses, from the first to beyond the last.

# Classes are among these since cloudpickle would write a copy's attributes over the original's.
_SHARED = (type, ModuleType, random.SystemRandom, type(threading.Lock()), type(threading.RLock()))
_MANY_EXAMPLES = 1000


class FunctionSnapshot:
    """A function as it is now, with its closure, its attributes and the globals that it uses.

    Args:
        largest: Arrays with more elements are taken for data, and are not copied.

    Attributes:
        shared: By id, the objects that every copy shares with the original. Of a long list of
            examples, a copy has its own list, which it may shuffle, and shares the items.
        error: Why it cannot be copied, or None.
    """

    def __init__(self, function: Gradient, largest: int) -> None:
        self.function, self.largest = function, largest
        self.shared: dict[int, Any] = {}
        self.pickled = b""
        self.error: Exception | None = None
        try:
            # Pickling would untie a view from its array, so memory with two names is shared too.
            if aliased := _overlapping(self._pickle(aliased=set())):
                self._pickle(aliased)
        except Exception as error:
            self.error = error

    def copy(self, seed: Sequence[int] | None = None) -> Gradient:
        """A new copy. With a seed, the generators that it holds draw numbers of their own."""
        if self.error is not None:
            raise self.error
        unpickler = _Unpickler(self.pickled, self.shared)
        function: Gradient = unpickler.load()
        generators = [] if seed is None else unpickler.load()
        if generators:
            words = np.random.SeedSequence(seed).generate_state(len(generators)).tolist()
            for generator, word in zip(generators, words, strict=True):
                _reseed(generator, word)
        return function

    def _pickle(self, aliased: set[Span]) -> list[Span]:
        """Pickle the function and then its generators. Returns where its arrays lie."""
        import cloudpickle

        generator_types, global_generators = _generators()
        generators: dict[int, Any] = {}
        arrays: dict[int, Any] = {}
        keeping_ids: list[Any] = []  # A list that pickling made would otherwise give up its id.

        def persistent_id(_: object, value: Any) -> int | None:
            if type(value) in (float, int, str):  # There may be millions.
                return None
            if _is_list_of_examples(value):
                self.shared[id(value)] = list(value)
                keeping_ids.append(value)
                return id(value)
            if is_array(type(value)):
                arrays[id(value)] = value
                shared = math.prod(value.shape) > self.largest or _span(value) in aliased
            else:
                shared = id(value) in global_generators or _is_code_or_lock(value)
            if shared:
                self.shared[id(value)] = value
            elif isinstance(value, generator_types):
                generators[id(value)] = value
            return id(value) if shared else None

        file = io.BytesIO()
        pickler = type("Pickler", (cloudpickle.Pickler,), {"persistent_id": persistent_id})(file)
        pickler.dump(self.function)
        pickler.dump(list(generators.values()))
        self.pickled = file.getvalue()
        # A PyTorch parameter that is copied comes a second time, as its plain tensor.
        return [
            _span(array)
            for key, array in arrays.items()
            if key in self.shared or not _is_parameter(array)
        ]


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, shared: dict[int, Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._shared = {key: list(v) if type(v) is list else v for key, v in shared.items()}

    def persistent_load(self, key: int) -> Any:
        return self._shared[key]


def _is_list_of_examples(value: Any) -> bool:
    if type(value) is not list or len(value) <= _MANY_EXAMPLES:
        return False
    return isinstance(value[0], (tuple, list, dict)) or is_array(type(value[0]))


def _is_parameter(array: Any) -> bool:
    return is_tensor(array) and isinstance(array, sys.modules["torch"].nn.Parameter)


def _span(array: Any) -> Span:
    if isinstance(array, np.ndarray):
        return np.lib.array_utils.byte_bounds(array)
    if is_tensor(array) and not array.is_sparse:
        storage = array.untyped_storage()
        return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    start = getattr(getattr(array, "data", None), "ptr", 0)  # CuPy's. JAX's are never written.
    return start, start + (array.nbytes if start else 0)


def _overlapping(spans: list[Span]) -> set[Span]:
    found: set[Span] = set()
    furthest = (0, 0)
    for span in sorted(span for span in spans if span[0] < span[1]):
        if span[0] < furthest[1]:
            found |= {span, furthest}
        furthest = span if span[1] > furthest[1] else furthest
    return found


def _is_code_or_lock(value: Any) -> bool:
    if isinstance(value, _SHARED):
        return True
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
