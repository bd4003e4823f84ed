"""The scalar rules of the dense update. `interface/bfgs.py` explains them."""

from __future__ import annotations

import math

from fastopt_kernels.arrays import Array
from fastopt_kernels.interface.bfgs import LARGEST_SHIFT, NEAR_LIMIT


def pair_scale(largest_s: float, largest_y: float) -> float:
    """The power of two whose square brings the product of these two near 1."""
    shift = -((math.frexp(largest_s)[1] + math.frexp(largest_y)[1]) // 2)
    return math.ldexp(1.0, min(max(shift, -LARGEST_SHIFT), LARGEST_SHIFT))


def is_invalid_row(H: Array, i: int, asymmetry: float) -> bool:
    """Whether row i, with the first row or the one before, shows H not to be symmetric positive."""
    own = float(H[i, i])
    invalid = not own > 0
    for j in (0, max(i - 1, 0)):
        entry, size = float(H[i, j]), math.sqrt(abs(own)) * math.sqrt(abs(float(H[j, j])))
        invalid |= abs(entry - H[j, i]) > asymmetry * size or abs(entry) > (1 + asymmetry) * size
    return invalid


def upward_drift(old_terms: float, sy: float, eps: float) -> float:
    """The share by which the whole diagonal rises. `old_terms` is Σ Hᵢᵢ yᵢ² + |y·Hy|."""
    return eps if NEAR_LIMIT * eps * old_terms > sy else 0.0


def new_diagonal_entry(
    old: float, growth: float, n: int, drift: float, eps: float, tiny: float, margin: float
) -> tuple[float, int]:
    """The entry, and a loss: 1 if it is swamped, 2 if it underflows. A total of 2 declines."""
    cover = 2 * math.sqrt(n) * eps * max(growth, 0.0)
    new = old + growth
    new += cover + drift * new
    return new, 2 if new < tiny else int(margin * cover > old)


def is_resolved(
    sy: float, old_terms: float, s_terms: float, w_terms: float, lost: float, resolution: float
) -> bool:
    """Whether the new H is safe from rounding. `s_terms` is ‖s∘y‖², and `w_terms` ‖w∘y‖²."""
    terms = old_terms + 2 * math.sqrt(s_terms) * math.sqrt(w_terms)
    return resolution * terms <= sy and lost < 2


def updated_entry(
    Hv: Array, v: Array, s: Array, w: Array, gain: Array, sv: Array, wv: Array
) -> Array:
    """An entry of H v, or all of them, after an update that adds `gain` to the diagonal."""
    return Hv + (s * wv + w * sv) + (gain - 2 * s * w) * v


def entry_bound(largest_diagonal: float, largest_s: float, largest_w: float) -> float:
    """A positive definite matrix has its largest entry on the diagonal, which may be raised too."""
    return 1.001 * (largest_diagonal + 2 * largest_s * largest_w + largest_s + largest_w)
