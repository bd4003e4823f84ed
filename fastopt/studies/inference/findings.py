"""One estimator's sums, in the form that every kind of study shares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fastopt.stochastic.run import Run
from fastopt.studies.inference.confidence import Evidence
from fastopt.studies.inference.residuals import Residuals
from fastopt.studies.inference.sizes import Lengths, Sizes
from fastopt.studies.inference.sums import RunningSums
from fastopt.studies.intervals import Curve, Interval
from fastopt_kernels.arrays import Array

MEASURES = ("mean_variance", "norm_variance")


@dataclass(frozen=True)
class Findings:
    """What `summarise` makes an `Estimate` of. Its vectors are on the host, and are handed over.

    Attributes:
        evidence: One for each series of the sums' `bins`.
        leaf_evidence: One for each leaf of a tree.
        step_evidence: That for `step_variance`, if it was measured.
        variance: Each component's.
        signal: An estimate of ‖E g‖², for `signal_to_noise`.
        residuals: None without a reference, and for the reference itself.
        lengths: At a point, what `sizes` were made from.
        doubt: A reason for a warning. The other fields go to the `Estimate` as they are.
    """

    sums: RunningSums
    evidence: Sequence[Evidence]
    leaf_evidence: Sequence[Evidence]
    step_evidence: Evidence | None
    variance: Array
    signal: float
    sizes: Sizes
    residuals: Residuals | None
    lengths: Lengths | None = None
    mean: Array | None = None
    objective: Interval | None = None
    curves: Mapping[str, Curve] = field(default_factory=dict)
    runs: Sequence[Run] = ()
    doubt: str | None = None
