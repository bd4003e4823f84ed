"""Powell's damping of a pair with negative curvature, given H y."""

from fastopt_kernels.interface.damping import Damping
from fastopt_kernels.selfcheck import Inputs, case


@case(moves="8n")
def damping(kernels: Damping, make: Inputs) -> object:
    y, copy = make.normal(1100), make.normal(1100)
    s, u = -y * make.positive(1100), y * make.positive(1100)
    return kernels.damp(s, u, y, 0.2, copy), copy
