"""Comparing gradient estimators by variance, bias and cost, with intervals."""

from fastopt.stochastic.samples import Parts
from fastopt.studies.along_paths import compare
from fastopt.studies.at_point import measure
from fastopt.studies.intervals import Interval
from fastopt.studies.problems.change_point import ChangePoint, coal_disasters
from fastopt.studies.problems.torch_model import from_torch
from fastopt.studies.problems.toys import ObliqueJump, OneJump
from fastopt.studies.result import Estimate, ReliabilityWarning, Study
from fastopt.studies.tracker import Tracker

__all__ = [
    "ChangePoint",
    "Estimate",
    "Interval",
    "ObliqueJump",
    "OneJump",
    "Parts",
    "ReliabilityWarning",
    "Study",
    "Tracker",
    "coal_disasters",
    "compare",
    "from_torch",
    "measure",
]
