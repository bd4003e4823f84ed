"""A row for each first-order rule. It drives the rule's tests and its step function's benchmark."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import fastopt
from fastopt_bench.registry import GENERIC, Case, Size, Target
from fastopt_bench.targets import AtMost, ShareOfLimit, Speedup

SMALL, MEDIUM, LARGE = Size(1_000), Size(1_000_000), Size(30_000_000)
LEVEL_WITH_TORCH = Speedup(0.95, over="torch")
NO_TEMPORARY = AtMost("extra_bytes", 1e6)
LR = 1e-3

Keywords = Mapping[str, Any]


def on_a_card(*targets: Target) -> Case:
    return Case(
        ShareOfLimit(0.9), Speedup(3, over=GENERIC), *targets, n=Size(100_000_000), device="cuda"
    )


class Timing(NamedTuple):
    """How a step function is benchmarked, at the rate `LR`, beside PyTorch and optax."""

    keywords: Keywords
    optax: Callable[[Any], Any]  # Builds the same rule from the module.
    optax_slot: str  # Its name for our first slot.
    fused_on: Sequence[str] = ("cpu", "cuda")  # Elsewhere, PyTorch's `foreach` form is the rival.
    cases: Sequence[Case] = (
        Case(n=MEDIUM),
        Case(LEVEL_WITH_TORCH, ShareOfLimit(0.9), n=LARGE),
        on_a_card(LEVEL_WITH_TORCH),
    )


class RuleRow(NamedTuple):
    name: str  # Of its class in `fastopt`, `fastopt.interop.torch` and `torch.optim`.
    step: Callable[..., None]  # Takes (param, grad, *slots), `step` and the class's keywords.
    tested: Mapping[str, Keywords]  # By a label for the test.
    timing: Timing | None = None

    def slots(self, keywords: Keywords) -> dict[str, float]:
        """The key and the starting value of each array that the class keeps with these keywords."""
        state = getattr(fastopt, self.name)(np.zeros(()), **keywords).state_dict()["params"][0]
        return {key: float(start) for key, start in state.items() if key != "step"}


def _adam_step(*arrays: Any, amsgrad: bool = False, **keywords: Any) -> None:
    fastopt.adam_step(*arrays[:4], max_exp_avg_sq=arrays[4] if amsgrad else None, **keywords)


RULES = [
    RuleRow(
        "Adam",
        _adam_step,
        {
            "adam": {},
            "adam-coupled": {"weight_decay": 0.2, "maximize": True, "eps": 0.1},
            "amsgrad": {"betas": (0.5, 0.6), "amsgrad": True},
        },
        Timing(
            {},
            lambda optax: optax.adam(LR),
            "mu",
            cases=[
                Case(Speedup(5, over="torch"), n=SMALL),
                Case(n=Size(30_000)),
                Case(Speedup(1.3, over="torch"), n=MEDIUM),
                Case(LEVEL_WITH_TORCH, ShareOfLimit(0.9), NO_TEMPORARY, n=LARGE),
                Case(n=SMALL, device="cuda"),
                on_a_card(LEVEL_WITH_TORCH),
            ],
        ),
    ),
    RuleRow(
        "AdamW", partial(_adam_step, decoupled_weight_decay=True), {"adamw": {"weight_decay": 0.3}}
    ),
    RuleRow(
        "SGD",
        fastopt.sgd_step,
        {
            "sgd": {"weight_decay": 0.1, "maximize": True},
            "momentum": {"momentum": 0.9, "dampening": 0.3},
            "nesterov": {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1},
        },
        Timing({"momentum": 0.9}, lambda optax: optax.sgd(LR, 0.9), "trace"),
    ),
    RuleRow(
        "Adagrad",
        fastopt.adagrad_step,
        {"adagrad": {"lr_decay": 0.2, "weight_decay": 0.1}},
        Timing({}, lambda optax: optax.adagrad(LR, 0.0, 1e-20), "sum_of_squares", ["cpu"]),
    ),
]
