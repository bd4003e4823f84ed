"""What the samples at one point show."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from fastopt.studies.inference.confidence import has_heavy_component
from fastopt.studies.inference.findings import Findings
from fastopt.studies.inference.lengths import SquaredLength
from fastopt.studies.inference.point_sums import PointSums, VectorSums
from fastopt.studies.inference.residuals import Residuals
from fastopt.studies.inference.sizes import Lengths, sizes_at_point
from fastopt_kernels.arrays import Array, ieee_silently, to_host


@ieee_silently
def findings_at_point(
    sums: Mapping[str, PointSums], exact: Array | None, reference: str | None, call_rows: int
) -> dict[str, Findings]:
    """Each estimator's, given the exact gradient or the name of the reference, if either is."""
    batched = any(each.step_bins is not None for each in sums.values())
    gradients = {name: each.gradient.on_host(batched) for name, each in sums.items()}
    exact, reference_length, reference_changes = to_host(exact), None, None
    squared = {name: each.squared_lengths(exact) for name, each in gradients.items()}
    if exact is not None:
        reference_length = SquaredLength(float(np.einsum("i,i", exact, exact)))
    elif reference is not None:
        reference_length = squared[reference][0]
        reference_changes = to_host(sums[reference].changes)

    def reference_size(components: Array | slice) -> Array:
        if exact is not None:
            return abs(exact[components])
        theirs = gradients[str(reference)].rows.columns(components)
        return np.hypot(theirs.mean, np.sqrt(theirs.variance))

    findings = {}
    for name, each in sums.items():
        errors, residuals = gradients[name], None
        signal, squared_bias = squared[name]
        lengths = Lengths(signal)
        if reference_length is not None and name != reference:
            if exact is None and each.differences is not None:
                errors = each.differences.on_host(batched)
                squared_bias, _ = errors.squared_lengths(None)
            bias = errors.rows.mean
            if exact is not None:
                bias -= exact
            lengths = Lengths(signal, squared_bias, reference_length)
            residuals = Residuals(
                errors.rows,
                bias,
                errors.calls,
                call_rows,
                reference_size,
                to_host(each.changes),
                reference_changes,
                each.in_float32,
            )
        findings[name] = _findings(each, gradients[name], lengths, residuals)
    return findings


def _findings(
    sums: PointSums, whole: VectorSums, lengths: Lengths, residuals: Residuals | None
) -> Findings:
    # The temporary vector comes first, so that the two that are kept can take its place.
    call_variance = None if whole.calls is None else whole.calls.variance.mean()
    mean, variance = whole.rows.mean, whole.rows.variance
    of_vectors = [variance.mean(), *(each.on_host().variance.mean() for each in sums.vectors[1:])]
    pairs = zip(of_vectors, (norms.variance[0] for norms in sums.norms), strict=True)
    evidence = sums.bins.evidence([value for pair in pairs for value in pair])
    heavy = has_heavy_component(whole.rows, variance)
    evidence[0] = evidence[0]._replace(has_heavy_component=heavy)
    leaf_evidence, step_evidence = [], None
    if sums.leaf_bins is not None:
        leaves = [variance[start:end].sum() for start, end in pairwise(sums.edges)]
        leaf_evidence = sums.leaf_bins.evidence(leaves)
    if sums.step_bins is not None and call_variance is not None:
        (step_evidence,) = sums.step_bins.evidence([call_variance])
    signal = lengths.signal.value
    if whole.calls is not None:  # `signal_to_noise` is that of single rows.
        signal = float(np.einsum("i,i", mean, mean) - variance.sum() / whole.rows.count)
    return Findings(
        sums,
        evidence,
        leaf_evidence,
        step_evidence,
        variance,
        signal,
        sizes_at_point(lengths, evidence[0], sums.size),
        residuals,
        lengths=lengths,
        mean=mean,
    )
