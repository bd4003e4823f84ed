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
FUSED, FOREACH = {"fused": True}, {"foreach": True}


def on_a_card(*targets: Target) -> Case:
    return Case(
        ShareOfLimit(0.9), Speedup(3, over=GENERIC), *targets, n=Size(100_000_000), device="cuda"
    )


class Timing(NamedTuple):
    """How a step function is benchmarked, at the rate `LR`, beside PyTorch and optax."""

    keywords: Keywords
    optax: Callable[[Any], Any]  # Builds the same rule from the module.
    optax_slot: str  # Its name for our first slot.
    # By device, the keywords that select PyTorch's fastest form.
    fastest: Mapping[str, Keywords] = {"cpu": FUSED, "cuda": FUSED}
    cases: Sequence[Case] = (
        Case(n=MEDIUM),
        Case(LEVEL_WITH_TORCH, ShareOfLimit(0.9), n=LARGE),
        on_a_card(LEVEL_WITH_TORCH),
    )


class RuleRow(NamedTuple):
    name: str  # Of its class in `fastopt`, `fastopt.interop.torch` and `pytorch_class`.
    step: Callable[..., None]  # Takes (param, grad, *slots), `step` and the class's keywords.
    tested: Mapping[str, Keywords]  # By a label for the test.
    timing: Timing | None = None

    def slots(self, keywords: Keywords) -> dict[str, float]:
        """The key and the starting value of each array that the class keeps with these keywords."""
        state = getattr(fastopt, self.name)(np.zeros(()), **keywords).state_dict()["params"][0]
        return {key: float(start) for key, start in state.items() if key != "step"}


def _adam_step(*arrays: Any, amsgrad: bool = False, **keywords: Any) -> None:
    fastopt.adam_step(*arrays[:4], max_exp_avg_sq=arrays[4] if amsgrad else None, **keywords)


def _rmsprop_step(*arrays: Any, centered: bool = False, **keywords: Any) -> None:
    keywords["momentum_buffer"] = arrays[3] if keywords.get("momentum") else None
    fastopt.rmsprop_step(*arrays[:3], grad_avg=arrays[-1] if centered else None, **keywords)


def pytorch_class(name: str) -> Any:
    """The optimizer that PyTorch's users would otherwise have."""
    import torch

    from fastopt_bench.operations._torch_lion import Lion

    return Lion if name == "Lion" else getattr(torch.optim, name)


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
                *(Case(LEVEL_WITH_TORCH, n=Size(10**k), device="cuda") for k in (3, 5, 6, 7)),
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
        Timing(
            {},
            lambda optax: optax.adagrad(LR, 0.0, 1e-20),
            "sum_of_squares",
            {"cpu": FUSED, "cuda": FOREACH},
        ),
    ),
    RuleRow(
        "RMSprop",
        _rmsprop_step,
        {
            "rmsprop": {"alpha": 0.8, "weight_decay": 0.1, "maximize": True},
            "rmsprop-momentum": {"lr": 0.01, "momentum": 0.7, "eps": 0.01},
            "centered": {"lr": 0.01, "centered": True},
            "centered-momentum": {"lr": 0.01, "centered": True, "momentum": 0.5, "alpha": 0.9},
        },
        Timing(
            {},
            lambda optax: optax.rmsprop(LR, 0.99, eps_in_sqrt=False),
            "nu",
            {"cpu": {"foreach": False}, "cuda": FOREACH},
            [Case(n=MEDIUM), Case(Speedup(3.5, over="torch"), n=LARGE), on_a_card()],
        ),
    ),
    RuleRow(
        "Lion",
        fastopt.lion_step,
        {"lion": {"betas": (0.8, 0.6), "weight_decay": 0.3, "maximize": True}},
        Timing(
            {},
            lambda optax: optax.lion(LR, weight_decay=0.0),
            "mu",
            {"cpu": {}, "cuda": {}},
            [
                Case(n=MEDIUM),
                Case(ShareOfLimit(0.9), Speedup(1, over="optax"), n=LARGE),
                on_a_card(),
            ],
        ),
    ),
]
