"""The names that a file for `fastopt bench FILE.py` is written against."""

from fastopt_bench.limits import byte_limit
from fastopt_bench.registry import Case, Contest, Report, Rival, Size, Sweep, Trial, operation
from fastopt_bench.targets import AtMost, ShareOfLimit, Speedup

__all__ = [
    "AtMost",
    "Case",
    "Contest",
    "Report",
    "Rival",
    "ShareOfLimit",
    "Size",
    "Speedup",
    "Sweep",
    "Trial",
    "byte_limit",
    "operation",
]
