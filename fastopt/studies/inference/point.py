"""What the samples at one point show."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from fastopt.studies.inference.confidence import has_heavy_component
from fastopt.studies.inference.findings import Findings
from fastopt.studies.inference.lengths import NoiseShape, SquaredLength
from fastopt.studies.inference.moments import Moments
from fastopt.studies.inference.point_sums import PointSums, VectorSums
from fastopt.studies.inference.residuals import Residuals
from fastopt.studies.inference.sizes import Lengths, sizes_at_point
from fastopt_kernels.arrays import Array, ieee_silently, to_host


class _Summary:
    """`VectorSums` on the host, with the long vectors computed once."""

    def __init__(self, sums: VectorSums, batched: bool) -> None:
        self.sums, self.rows = sums, sums.rows.on_host()
        self.mean, self.variance = self.rows.mean, self.rows.variance
        self.calls = sums.calls and sums.calls.on_host()
        if batched and self.calls is None:  # The only call was cut short, and stands for itself.
            self.calls = Moments(1, self.rows.table, self.rows.changes)

    def squared_length(self, shape: NoiseShape, mean: Array) -> SquaredLength:
        """That of `mean`, which is the rows' mean or a constant away from it."""
        if self.calls is None:
            return shape.squared_length(mean, self.variance, self.rows.count)
        of_whole_calls = mean + (self.calls.mean - self.mean)
        return shape.squared_length(of_whole_calls, self.calls.variance, self.calls.count)

    def own_length(self) -> SquaredLength:
        return self.squared_length(self.sums.about_zero, self.mean)


@ieee_silently
def findings_at_point(
    sums: Mapping[str, PointSums], exact: Array | None, reference: str | None, call_rows: int
) -> dict[str, Findings]:
    """Each estimator's, given the exact gradient or the name of the reference, if either is."""
    summaries = {
        name: _Summary(each.gradient, each.step_bins is not None) for name, each in sums.items()
    }
    truth, length, changes = to_host(exact), None, None
    if truth is not None:
        length = SquaredLength(float(np.einsum("i,i", truth, truth)))
    elif reference is not None:
        theirs = summaries[reference]
        truth, length = np.hypot(theirs.mean, np.sqrt(theirs.variance)), theirs.own_length()
        changes = theirs.rows.changes

    findings = {}
    for name, each in sums.items():
        own, residuals = summaries[name], None
        lengths = Lengths(own.own_length())
        if length is not None and name != reference:
            if exact is None and each.differences is not None:
                errors = _Summary(each.differences, own.calls is not None)
                bias, squared = errors.mean, errors.own_length()
            else:
                errors, bias = own, own.mean - truth
                squared = own.squared_length(own.sums.about_target, bias)
            lengths = Lengths(lengths.signal, squared, length)
            residuals = Residuals(
                errors.rows,
                bias,
                errors.variance,
                errors.calls,
                group_rows=call_rows,
                reference=truth,
                changes=own.rows.changes,
                reference_changes=changes,
                in_float32=each.in_float32,
            )
        findings[name] = _findings(each, own, lengths, residuals)
    return findings


def _findings(
    sums: PointSums, whole: _Summary, lengths: Lengths, residuals: Residuals | None
) -> Findings:
    variance, edges = whole.variance, sums.edges
    of_vectors = [variance.mean(), *(each.on_host().variance.mean() for each in sums.vectors[1:])]
    pairs = zip(of_vectors, (norms.variance[0] for norms in sums.norms), strict=True)
    evidence = sums.bins.evidence([value for pair in pairs for value in pair])
    heavy = has_heavy_component(whole.rows, variance)
    evidence[0] = evidence[0]._replace(has_heavy_component=heavy)
    leaf_evidence, step_evidence = [], None
    if sums.leaf_bins is not None:
        leaves = [variance[start:end].sum() for start, end in pairwise(edges)]
        leaf_evidence = sums.leaf_bins.evidence(leaves)
    if sums.step_bins is not None and whole.calls is not None:
        (step_evidence,) = sums.step_bins.evidence([whole.calls.variance.mean()])
    signal = lengths.signal.value
    if whole.calls is not None:  # `signal_to_noise` is that of single rows.
        signal = float(np.einsum("i,i", whole.mean, whole.mean) - variance.sum() / whole.rows.count)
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
        mean=whole.mean,
    )
