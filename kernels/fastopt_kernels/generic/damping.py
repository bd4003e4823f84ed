"""The blend behind every damping of a curvature pair."""

from __future__ import annotations

from fastopt_kernels.arrays import Array, ieee_silently, is_device_array, namespace


@ieee_silently
def damp(
    vector: Array, target: Array, probe: Array, mu: float, probe_copy: Array
) -> tuple[Array, Array]:
    xp, dtype = namespace(vector), vector.dtype
    if probe_copy.size:
        probe_copy[...] = probe
    vector, target, probe = (a.astype("float64", copy=False) for a in (vector, target, probe))
    if probe.size:  # The probe's length does not affect θ, so choose one that keeps sums in range.
        probe = xp.ldexp(probe, -xp.frexp(abs(probe).max())[1])
    has, full = vector @ probe, target @ probe
    share = (1 - mu) * full / (full - has)
    theta = xp.where((full > 0) & (has < mu * full) & (share < 1), share, 1.0)
    blend = xp.where(theta == 1, vector, theta * vector + (1 - theta) * target)
    return blend.astype(dtype, copy=False), theta if is_device_array(vector) else float(theta)
