"""The product from bare pairs."""

from fastopt_kernels.interface.two_loop import AUTOMATIC, TwoLoop
from fastopt_kernels.selfcheck import Inputs, case


@case(moves="5mn + 6n")
def lbfgs_hv(kernels: TwoLoop, make: Inputs) -> object:
    S = make.normal(3, 300)
    return kernels.lbfgs_hv(S, S * make.positive(3, 300), make.normal(300), AUTOMATIC)
