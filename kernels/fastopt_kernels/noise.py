"""The random bits of stochastic rounding: a hash of (seed, step, tensor, role, element).

No generator's stream is involved, so the bits do not depend on threads, layouts or the device, and
a resumed run or a data-parallel replica gets the same ones. In arithmetic modulo 2³²:

    h = key + COUNTER_STEP · (index >> 1)        the element's index in C order
    h ^= h >> 16;  h *= MIXER;  h ^= h >> 15
    h *= role_multiplier(role);  h ^= h >> 16    the parameter is role 0, and its slots follow

An even element takes the bottom 16 bits, and its odd neighbour the top 16. Each stage is a
bijection. So an element's noise is as uniform, and as independent from step to step, as the keys
are, and those get a strong hash. The cheap one only has to keep elements and roles apart.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastopt_kernels.arrays import Array

COUNTER_STEP = 0x9E3779B1
MIXER = 0x7FEB352D

_WORD = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15


def role_multiplier(role: int) -> int:
    return 0x846CA68B * pow(0x915F77F5, role, 1 << 32) % (1 << 32)


def step_key(seed: int, step: int) -> int:
    return int(_mixed((_mixed(seed) + step * _GOLDEN) & _WORD))


def tensor_key(of_step: int, number: int) -> int:
    return int(_mixed((of_step + number * _GOLDEN) & _WORD)) >> 32


def tensor_keys(step_keys: Sequence[int], choices: Sequence[int], numbers: Sequence[int]) -> Array:
    """The key of each tensor, given its number and which of the `step_key`s is its own."""
    if len(numbers) == 1:  # On so few, NumPy would take ten times as long.
        return np.array([tensor_key(step_keys[choices[0]], numbers[0])], np.int64)
    words = np.array(step_keys, np.uint64).take(choices) + np.array(numbers, np.uint64) * _GOLDEN
    return (_mixed(words) >> 32).astype(np.int64)


def _mixed(words: Any) -> Any:
    """SplitMix64's output function, on an integer or on an array of uint64."""
    words = (words ^ words >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    words = (words ^ words >> 27) * 0x94D049BB133111EB & _WORD
    return words ^ words >> 31
