"""Cases for each first-order formula, on one tensor and on several, of n elements in all."""

from __future__ import annotations

from collections.abc import Iterator

from fastopt_kernels.generic.first_order import FORMULAS
from fastopt_kernels.interface.first_order import Coefficients, FirstOrder
from fastopt_kernels.selfcheck import Case, Inputs

_SHAPES = [(3, 1400), (0,), (), (300,)]


def _coefficients(rule: type, make: Inputs) -> Coefficients:
    values = make.rng.uniform(0.1, 0.9, len(rule.__annotations__)).tolist()
    coefficients: Coefficients = rule(*values)
    return coefficients


def _cases_for(name: str, rule: type, roles: int) -> Iterator[Case]:
    def one(kernels: FirstOrder, make: Inputs) -> object:
        written = [make.positive(4200) for _ in range(roles)]
        kernels.step(_coefficients(rule, make), make.normal(4200), written)
        return written

    def many(kernels: FirstOrder, make: Inputs) -> object:
        coefficients = [_coefficients(rule, make) for _ in range(2)]
        grads = [make.normal(*shape) for shape in _SHAPES]
        written = [[make.positive(*shape) for shape in _SHAPES] for _ in range(roles)]
        kernels.step_many(coefficients, [1, 0, 0, 1], grads, written, 0.3)
        return written

    moves = f"{1 + 2 * roles}n"
    yield Case("first_order", name, one, moves)
    yield Case("first_order", f"{name}_many", many, moves)


CASES = [
    each
    for (rule, roles), formula in FORMULAS.items()
    for each in _cases_for(formula.__name__, rule, roles)
]
