"""Comparing gradient estimators by variance, bias and cost, with intervals."""

from fastopt.studies.along_paths import compare
from fastopt.studies.at_point import measure
from fastopt.studies.intervals import Interval
from fastopt.studies.problems.change_point import ChangePoint, coal_disasters
from fastopt.studies.problems.toys import ObliqueJump, OneJump
from fastopt.studies.result import Estimate, ReliabilityWarning, Study

__all__ = [
    "ChangePoint",
    "Estimate",
    "Interval",
    "ObliqueJump",
    "OneJump",
    "ReliabilityWarning",
    "Study",
    "coal_disasters",
    "compare",
    "measure",
]
