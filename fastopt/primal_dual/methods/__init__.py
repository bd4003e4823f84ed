"""The iterations. Each yields its answer after every step, and leaves all else to the driver."""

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


def configure(name: str, options: Mapping[str, Any], *, auto: str) -> tuple[str, PrimalDualMethod]:
    """The method that `name` stands for, by name and with its options checked."""
    _checks.choice("method", name, ("auto", *METHODS))
    known = [] if name == "auto" else list(inspect.signature(METHODS[name]).parameters)
    for option in options:
        if option not in known:
            offer = f"its options are {', '.join(known)}" if known else "it has no options"
            if option.replace("_", "") == "maxiter":
                offer = "did you mean 'maxiter'?"
            raise TypeError(
                f"solve() got an unexpected keyword {option!r} for method {name!r}; {offer}"
            )
    chosen = auto if name == "auto" else name
    return chosen, METHODS[chosen](**options)
