"""Cases for the statistics of k samples of n components."""

from fastopt_kernels.interface.statistics import Statistics
from fastopt_kernels.selfcheck import Inputs, case


@case(moves="kn + 2n")
def gradient_stats_wide(kernels: Statistics, make: Inputs) -> object:
    return kernels.gradient_stats(make.normal(19, 300))


@case(moves="kn + 2n + 3k")
def gradient_stats_tall(kernels: Statistics, make: Inputs) -> object:
    return kernels.gradient_stats(make.normal(1100, 5))
