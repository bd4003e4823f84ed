"""Sums of squares that outgrow their dtype, as Adam's second moment does at g = 1e21 in float32.

A sum is never negative, which leaves the sign free. One that fits is stored as it is, and so means
what it does in PyTorch. One that does not is stored as -(sum · shrink²), until it fits again.
"""

from __future__ import annotations

from fastopt_kernels.arrays import Array
from fastopt_kernels.formulas.elementwise import constants, none_negative, sqrt, where


def add_square(total: Array, gain: Array, g: Array) -> Array:
    """total + gain · g². The stored total may have been multiplied by a decay first."""
    k = constants(total)
    plain = total + gain * g * g
    if none_negative(total) and none_negative(k.largest - plain):
        return plain
    outgrown, g = total < k.zero, g * k.shrink
    root = k.largest * k.shrink  # PyTorch lets a sum become infinite. As this square it can decay.
    shrunk = where(total > k.largest, root * root, total * k.shrink * k.shrink)
    shrunk = where(outgrown, -total, shrunk) + gain * g * g
    full = where(outgrown, shrunk * k.grow * k.grow, plain)
    return where((full > k.largest) & (shrunk < k.largest), -shrunk, full)


def less_square(total: Array, mean: Array) -> Array:
    """|total − mean²|, stored as `total` is. Rounding can leave a variance just below zero."""
    k = constants(total)
    if none_negative(total):
        return abs(total - mean * mean)
    shrunk = mean * k.shrink
    return where(total < k.zero, -abs(total + shrunk * shrunk), abs(total - mean * mean))


def over_root(numerator: Array, total: Array, factor: Array, eps: Array) -> Array:
    """numerator / (√total · factor + eps)."""
    k = constants(total)
    if eps >= k.negligible_eps and none_negative(total):
        return numerator / (sqrt(total) * factor + eps)
    if eps < k.negligible_eps:  # Nothing else would bound the step of a gradient with no square.
        total = where(abs(total) < k.least_normal, k.vanished, total)
    scale = where(total < k.zero, k.shrink, k.one)
    return numerator * scale / (sqrt(abs(total)) * factor + eps * scale)
