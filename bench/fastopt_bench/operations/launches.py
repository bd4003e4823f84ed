"""Calls on a card at sizes so small that launching them is all the cost."""

from collections.abc import Callable
from typing import Any

import fastopt
from fastopt_bench.data import copy_to, normal
from fastopt_bench.registry import Case, Contest, Rival, Size, Trial, operation
from fastopt_bench.targets import AtMost
from fastopt_kernels.arrays import namespace

_ADD = "one add"
_PAIRS, _TENSORS = 10, 200


def _vectors(count: int, n: int, device: str) -> list[Any]:
    return [copy_to(device, abs(row)) for row in normal((count, n), "float32", seed=0)]


def _adam_step(n: int, device: str) -> Callable[[], object]:
    x, g, m, v = _vectors(4, n, device)
    return lambda: fastopt.adam_step(x, g, m, v, step=3)


def _adam_on_many(n: int, device: str) -> Callable[[], object]:
    optimizer, grads = fastopt.Adam(_vectors(_TENSORS, n, device)), _vectors(_TENSORS, n, device)
    return lambda: optimizer.step(grads)


def _lbfgs_product(n: int, device: str) -> Callable[[], object]:
    H, (v, *steps) = fastopt.LBFGS(n, memory=_PAIRS), _vectors(1 + _PAIRS, n, device)
    for s in steps:
        H.update(s, s)
    return lambda: H @ v


def _lbfgs_hv(n: int, device: str) -> Callable[[], object]:
    S, (v,) = copy_to(device, normal((_PAIRS, n), "float32", seed=1)), _vectors(1, n, device)
    return lambda: fastopt.lbfgs_hv(S, S, v)


_CALLS = {
    "adam_step": (_adam_step, 8),
    "Adam.step": (_adam_on_many, 50),
    "H@v": (_lbfgs_product, 15),
    "lbfgs_hv": (_lbfgs_hv, 30),
}


@operation(
    *(
        Case(AtMost("seconds", adds, times=_ADD), call=call, n=Size(1000), device="cuda")
        for call, (_, adds) in _CALLS.items()
    )
)
def launch_cost(call: str, n: int, device: str = "cpu") -> Contest:
    """Small float32 calls beside one in-place add. `Adam` has 200 tensors, and L-BFGS 10 pairs."""

    def add() -> Trial:
        x, y = _vectors(2, n, device)
        in_place = namespace(x).add
        return Trial(lambda: in_place(x, y, out=x))

    return Contest(lambda: Trial(_CALLS[call][0](n, device)), rivals=[Rival(_ADD, add)])
