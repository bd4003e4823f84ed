"""Norms and projections over consecutive groups of a vector's elements."""

from fastopt_kernels.arrays import Array, ieee_silently, namespace
from fastopt_kernels.interface.groups import Segments


@ieee_silently
def group_norms(values: Array, groups: Segments) -> Array:
    xp = namespace(values)
    # Dividing by the mean magnitude keeps the squares in range.
    sizes = groups.starts[1:] - groups.starts[:-1]
    typical = segment_sums(abs(values) / sizes[groups.owners], groups)
    scales = xp.where(xp.isfinite(typical) & (typical > 0), typical, 1.0)
    return scales * xp.sqrt(segment_sums(xp.square(values / scales[groups.owners]), groups))


@ieee_silently
def dual_step(dual: Array, ascent: Array, step: float, groups: Segments, radii: Array) -> Array:
    moved = dual + step * ascent
    norms = group_norms(moved, groups)
    return moved * namespace(dual).where(norms <= radii, 1.0, radii / norms)[groups.owners]


def segment_sums(values: Array, segments: Segments) -> Array:
    xp = namespace(values)
    if values.size == 0:
        return xp.zeros(segments.count)
    return xp.bincount(segments.owners, weights=values, minlength=segments.count)
