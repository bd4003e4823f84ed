"""The first-order methods. Each yields its answer after every step, for the driver to judge.

`driver.py` has the loop, and `problem.py` what the methods work on and how a point is assessed.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from fastopt import _checks
from fastopt.primal_dual.methods.accelerated import Accelerated, Restarted
from fastopt.primal_dual.methods.forward_backward import ForwardBackward, ForwardBackwardForward
from fastopt.primal_dual.methods.nested import Nested
from fastopt.primal_dual.methods.protocol import PrimalDualMethod
from fastopt.primal_dual.methods.stochastic import Stochastic

METHODS: dict[str, Callable[..., PrimalDualMethod]] = {
    "nested": Nested,
    "restarted": Restarted,
    "fb": ForwardBackward,
    "fbf": ForwardBackwardForward,
    "accelerated": Accelerated,
    "stochastic": Stochastic,
}


DEFAULT = "newton"


def configure(name: str, options: Mapping[str, Any]) -> PrimalDualMethod | None:
    """The first-order method of this name with its options checked, or None for the default."""
    _checks.choice("method", name, ("auto", DEFAULT, *METHODS))
    known = list(inspect.signature(METHODS[name]).parameters) if name in METHODS else []
    for option in options:
        if option not in known:
            offer = f"its options are {', '.join(known)}" if known else "it has no options"
            if option.replace("_", "") == "maxiter":
                offer = "did you mean 'maxiter'?"
            raise TypeError(
                f"solve() got an unexpected keyword {option!r} for method {name!r}; {offer}"
            )
    return METHODS[name](**options) if name in METHODS else None
