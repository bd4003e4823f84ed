"""A random stream for each sample, which depends only on the seed, the step and the index."""

from __future__ import annotations

import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from fastopt import _checks
from fastopt._intake import Tree, is_array, is_tensor
from fastopt._state.checkpoint import Checkpoint

_SEED_BITS = 53  # A seed that we choose survives being read as a float, from JSON or a spreadsheet.
_globals_lock = threading.RLock()


def resolve_seed(seed: int | None, checkpoint: Checkpoint | None = None) -> int:
    """The seed, checked. For None, any saved one, or else one from the operating system."""
    if seed is None and checkpoint is not None:
        seed = checkpoint.saved("settings", "seed")
    if seed is None:
        return random.SystemRandom().getrandbits(_SEED_BITS)
    return _checks.count("seed", seed, at_least=0)


def derive_seed(seed: int, *path: int) -> int:
    """A seed whose streams are independent of those of `seed` and of every other path."""
    (word,) = np.random.SeedSequence(seed, spawn_key=path).generate_state(1, np.uint64)
    return int(word) >> (64 - _SEED_BITS)


class Streams:
    """One Generator that can be moved to the start of any sample's stream.

    Philox (Salmon et al., 2011) encrypts a counter of four words, under a key that here comes from
    the seed. Drawing advances word 0 and `jumped` advances word 2, which leaves words 1 and 3 for
    the index and the step. Setting them is far cheaper than seeding a Generator.
    """

    def __init__(self, seed: int) -> None:
        self._counter = [0, 0, 0, 0]
        self._spawner = _Spawner(seed, self._counter)
        np.random.bit_generator.ISpawnableSeedSequence.register(_Spawner)
        self._bits = np.random.Philox(self._spawner)  # type: ignore[arg-type]
        self._generator = np.random.Generator(self._bits)
        # NumPy reads lists faster than arrays. The buffer is marked as used up.
        self._state: Any = {
            "bit_generator": "Philox",
            "state": {"counter": self._counter, "key": self._bits.state["state"]["key"].tolist()},
            "buffer": [0, 0, 0, 0],
            "buffer_pos": 4,
            "has_uint32": 0,
            "uinteger": 0,
        }

    def at(self, step: int, index: int) -> np.random.Generator:
        """The Generator, at the start of this sample's stream. It is valid until the next call."""
        self._counter[1] = index
        self._counter[3] = step
        self._spawner.spawned = 0
        self._bits.state = self._state
        return self._generator


class _Spawner:
    """A seed sequence whose children depend on the sample, so that `rng.spawn` is reproducible.

    NumPy's own would number them by how many this process happens to have spawned before.
    """

    def __init__(self, seed: int, counter: list[int]) -> None:
        self._seed = seed
        self._counter = counter
        self.spawned = 0

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        _, index, _, step = self._counter
        return np.random.SeedSequence(self._seed, spawn_key=(step, index)).generate_state(
            n_words, dtype
        )

    def spawn(self, n_children: int) -> list[np.random.SeedSequence]:
        _, index, _, step = self._counter
        first, self.spawned = self.spawned, self.spawned + n_children
        return [
            np.random.SeedSequence(self._seed, spawn_key=(step, index, child))
            for child in range(first, self.spawned)
        ]


def seed_globals(f: Callable[..., Any]) -> Callable[..., Any]:
    """Adapt an `f(x)` that draws from the global generators to the form `grad(x, rng)`.

    Each call seeds `random`, `numpy.random` and, if it is loaded, PyTorch from the sample's
    stream, and puts the caller's states back afterwards. A Generator that `f` has captured is out
    of reach: draw from `rng` instead. With `batched=True`, `f` is called as `f(x, k)`.

    A Dask worker draws from `random` for its own ends, so there only NumPy's and PyTorch's numbers
    can be repeated.

    Example:
        >>> import fastopt, numpy as np
        >>> grad = fastopt.seed_globals(lambda x: x + np.random.randn(2))
        >>> first, second = (fastopt.stochastic_adam(grad, [1.0, 2.0], 5, seed=0) for _ in "12")
        >>> bool((first.x == second.x).all())
        True
    """
    return _GloballySeeded(_checks.function("f", f))


class _GloballySeeded:
    """A class and not a closure, so that only `f` is sent to workers by value."""

    def __init__(self, f: Callable[..., Any]) -> None:
        self.f = f

    def __call__(self, x: Any, rng: np.random.Generator, *count: int) -> Any:
        words = _seed_words(rng)
        spare = _copied(x)
        with globals_restored():
            generators = len(_torch_generators())
            reseed_globals(words)
            result = self.f(x, *count)
        if len(_torch_generators()) == generators:
            return result
        # That call loaded PyTorch or started CUDA, and so drew from an unseeded generator.
        with globals_restored():
            reseed_globals(words)
            return self.f(spare, *count)


def _copied(x: Any) -> Any:
    tree = Tree("x", x)
    return tree.build(
        leaf.clone() if is_tensor(leaf) else leaf.copy() if is_array(leaf) else leaf
        for leaf in tree.leaves("x", x)
    )


@contextmanager
def globals_seeded_from(rng: np.random.Generator) -> Iterator[None]:
    """A block in which the global generators follow a sample's stream."""
    with globals_restored():
        reseed_globals(_seed_words(rng))
        yield


def _seed_words(rng: np.random.Generator) -> Any:
    return rng.integers(1 << 32, size=10, dtype=np.uint32)


@contextmanager
def globals_restored() -> Iterator[None]:
    """Have the global generators alone for a block, and then put their states back."""
    with _globals_lock, ExitStack() as restore:  # The threads of a Dask worker share them.
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state(legacy=False))
        for generator in _torch_generators():
            restore.callback(generator.set_state, generator.get_state())
        yield


def reseed_globals(words: Any) -> None:
    """Seed the global generators from ten 32-bit words."""
    random.seed(words[:4].tobytes())
    np.random.seed(words[4:8])
    for offset, generator in enumerate(_torch_generators()):
        generator.manual_seed((int(words[8]) << 32 | int(words[9])) ^ offset)


def _torch_generators() -> list[Any]:
    torch = sys.modules.get("torch")
    return [] if torch is None else [torch.default_generator, *torch.cuda.default_generators]
