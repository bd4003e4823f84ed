"""First-order steps, norms and optimizers, all in float32."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

import fastopt
from bench.limits import byte_limit
from bench.operations._optimizers import (
    Weights,
    fastopt_trial,
    jax_copies,
    jitted,
    optax_rivals,
    torch_rival,
    with_optax,
)
from bench.registry import GENERIC, Case, Contest, Rival, Size, Sweep, Target, Trial, operation
from bench.targets import AtMost, ShareOfLimit, Speedup

SMALL, MEDIUM, LARGE = Size(1_000), Size(1_000_000), Size(30_000_000)
LR, MOMENTUM, WEIGHT_DECAY, MAX_NORM, FIRST_SUM = 1e-3, 0.9, 1e-2, 1.0, 0.1
BETA1, BETA2, EPS = 0.9, 0.999, 1e-8
THROUGH_TORCH = "fastopt.interop.torch"

LEVEL_WITH_TORCH = Speedup(0.95, over="torch")
NO_TEMPORARY = AtMost("extra_bytes", 1e6)


def _on_a_card(*targets: Target) -> Case:
    return Case(
        ShareOfLimit(0.9), Speedup(3, over=GENERIC), *targets, n=Size(100_000_000), device="cuda"
    )


@operation(Case(n=MEDIUM), Case(NO_TEMPORARY, n=LARGE), _on_a_card())
def adam_moments(n: int, device: str = "cpu") -> Contest:
    """Adam's two float32 moments, beside PyTorch's in-place operations and jitted optax."""
    weights = Weights([n], device)

    def sampled(*moments: Any) -> list[Any]:
        return [weights.sample([moment]) for moment in moments]

    def ours() -> Trial:
        (grad,), m, v = weights.copies(weights.grads), weights.zeros(), weights.zeros()
        return Trial(lambda: fastopt.adam_moments(grad, m, v), lambda: sampled(m, v))

    def pytorch() -> Trial:
        (grad,) = weights.tensors(weights.grads)
        m, v = grad.new_zeros(n), grad.new_zeros(n)

        def run() -> None:
            m.lerp_(grad, 1 - BETA1)
            v.mul_(BETA2).addcmul_(grad, grad, value=1 - BETA2)

        return Trial(run, lambda: sampled(m, v))

    def jitted_optax(optax: Any) -> Trial:
        def step(moments: Any, grads: Any) -> Any:
            update = optax.tree_utils.tree_update_moment
            return [update(grads[0], moments[0], BETA1, 1), update(grads[0], moments[1], BETA2, 2)]

        zeros = jax_copies([weights.zeros()] * 2)
        return jitted(step, zeros, weights.grads, lambda m: sampled(*map(np.asarray, m)))

    def exact() -> list[Any]:
        g = weights.sample(weights.grads)
        return [(1 - BETA1) * g, (1 - BETA2) * g * g]

    return Contest(
        ours,
        rivals=[Rival("torch", pytorch, needs=["torch"]), *with_optax(weights, jitted_optax)],
        generic=weights.suit_generic,
        limit=weights.limit(updates=2),
        exact=exact,
    )


@operation(
    Case(Speedup(5, over="torch"), n=SMALL),
    Case(n=Size(30_000)),
    Case(Speedup(1.3, over="torch"), n=MEDIUM),
    Case(LEVEL_WITH_TORCH, ShareOfLimit(0.9), NO_TEMPORARY, n=LARGE),
    Case(n=SMALL, device="cuda"),
    _on_a_card(LEVEL_WITH_TORCH),
)
def adam_step(n: int, device: str = "cpu") -> Contest:
    """A float32 Adam step, beside PyTorch's with `fused=True` and jitted optax."""
    weights = Weights([n], device)

    def ours() -> Trial:
        x, grad = weights.copies(weights.params + weights.grads)
        m, v, steps = weights.zeros(), weights.zeros(), itertools.count(1)
        return Trial(
            lambda: fastopt.adam_step(x, grad, m, v, step=next(steps), lr=LR),
            lambda: [weights.sample([x]), weights.sample([m])],
        )

    return Contest(
        ours,
        rivals=[
            torch_rival(weights, lambda optim, x: optim.Adam(x, lr=LR, fused=True), "exp_avg"),
            *optax_rivals(weights, lambda optax: optax.adam(LR), "mu"),
        ],
        generic=weights.suit_generic,
        limit=weights.limit(updates=3),
        exact=lambda: _first_adam_step(weights),
    )


@operation(
    Case(n=MEDIUM),
    Case(LEVEL_WITH_TORCH, ShareOfLimit(0.9), n=LARGE),
    _on_a_card(LEVEL_WITH_TORCH),
)
def sgd_step(n: int, device: str = "cpu") -> Contest:
    """A float32 SGD step with momentum, beside fused PyTorch and jitted optax."""
    weights = Weights([n], device)

    def ours() -> Trial:
        (x, grad), z = weights.copies(weights.params + weights.grads), weights.zeros()
        return Trial(
            lambda: fastopt.sgd_step(x, grad, z, lr=LR, momentum=MOMENTUM),
            lambda: [weights.sample([x]), weights.sample([z])],
        )

    def pytorch(optim: Any, params: list[Any]) -> Any:
        return optim.SGD(params, lr=LR, momentum=MOMENTUM, fused=True)

    def exact() -> list[Any]:
        x, g = weights.sample(weights.params), weights.sample(weights.grads)
        return [x - LR * g, g]

    return Contest(
        ours,
        rivals=[
            torch_rival(weights, pytorch, "momentum_buffer"),
            *optax_rivals(weights, lambda optax: optax.sgd(LR, MOMENTUM), "trace"),
        ],
        generic=weights.suit_generic,
        limit=weights.limit(updates=2),
        exact=exact,
    )


@operation(
    Case(n=MEDIUM),
    Case(LEVEL_WITH_TORCH, ShareOfLimit(0.9), n=LARGE),
    _on_a_card(LEVEL_WITH_TORCH),
)
def adagrad_step(n: int, device: str = "cpu") -> Contest:
    """A float32 Adagrad step, beside fused PyTorch and jitted optax."""
    weights = Weights([n], device)

    def ours() -> Trial:
        x, grad = weights.copies(weights.params + weights.grads)
        squares = weights.zeros() + FIRST_SUM
        return Trial(
            lambda: fastopt.adagrad_step(x, grad, squares, lr=LR),
            lambda: [weights.sample([x]), weights.sample([squares])],
        )

    def pytorch(optim: Any, params: list[Any]) -> Any:
        # Not every supported PyTorch has a fused Adagrad for cards.
        fastest = {"fused" if device == "cpu" else "foreach": True}
        return optim.Adagrad(params, lr=LR, initial_accumulator_value=FIRST_SUM, **fastest)

    def exact() -> list[Any]:
        x, g = weights.sample(weights.params), weights.sample(weights.grads)
        squares = FIRST_SUM + g * g
        return [x - LR * g / np.sqrt(squares), squares]

    return Contest(
        ours,
        rivals=[
            torch_rival(weights, pytorch, "sum"),
            *optax_rivals(weights, lambda optax: optax.adagrad(LR, FIRST_SUM), "sum_of_squares"),
        ],
        generic=weights.suit_generic,
        limit=weights.limit(updates=2),
        exact=exact,
    )


@operation(Case(n=MEDIUM), Case(n=LARGE), _on_a_card())
def global_norm(n: int, device: str = "cpu") -> Contest:
    """A float32 gradient's norm. fastopt sums in float64, and the rivals in float32."""
    weights = Weights([n], device)

    def ours() -> Trial:
        grads = weights.copies(weights.grads)
        return Trial(lambda: fastopt.global_norm(grads))

    def pytorch() -> Trial:
        from torch.nn.utils import get_total_norm

        grads = weights.tensors(weights.grads)
        return Trial(lambda: float(get_total_norm(grads)))

    def jitted_optax(optax: Any) -> Trial:
        import jax

        norm, grads = jax.jit(optax.tree_utils.tree_norm), jax_copies(weights.grads)
        return Trial(lambda: float(norm(grads)))

    blas = Rival("numpy", lambda: Trial(lambda: np.linalg.norm(weights.grads[0])))
    return Contest(
        ours,
        rivals=[
            Rival("torch", pytorch, needs=["torch"]),
            *with_optax(weights, jitted_optax),
            *([blas] if device == "cpu" else []),
        ],
        generic=weights.suit_generic,
        limit=byte_limit(Sweep(n, reads=1), dtype="float32", device=device),
        exact=weights.grad_norm,
    )


@operation(Case(Speedup(1.3, over="torch"), NO_TEMPORARY, n=LARGE), _on_a_card(LEVEL_WITH_TORCH))
def clipped_adamw(n: int, device: str = "cpu") -> Contest:
    """`AdamW` with `max_grad_norm` in float32, beside `clip_grad_norm_` and then the fused step."""
    weights = Weights([n], device)

    def ours(params: list[Any]) -> Any:
        return fastopt.AdamW(params, lr=LR, weight_decay=WEIGHT_DECAY, max_grad_norm=MAX_NORM)

    def chain(optax: Any) -> Any:
        return optax.chain(optax.clip_by_global_norm(MAX_NORM), _optax_adamw(optax))

    return Contest(
        lambda: fastopt_trial(weights, ours, "exp_avg"),
        rivals=[
            torch_rival(weights, _fused_adamw, "exp_avg", clip_to=MAX_NORM),
            *optax_rivals(weights, chain, "mu"),
        ],
        generic=weights.suit_generic,
        limit=weights.limit(reads_first=1, updates=3),
        exact=lambda: _first_adam_step(
            weights, WEIGHT_DECAY, grad_scale=min(1, MAX_NORM / weights.grad_norm())
        ),
    )


_SPACINGS: dict[str, Callable[..., Any]] = {"geometric": np.geomspace, "even": np.linspace}
_TENSORS = Size(200, tiny=2)
_OVER_MANY = (Speedup(1.8, over="torch"), Speedup(1.3, over="torch", of=THROUGH_TORCH))


@operation(
    Case(*_OVER_MANY, tensors=_TENSORS, spacing="geometric"),
    Case(*_OVER_MANY, tensors=_TENSORS, spacing="even"),
    # XLA takes a quarter of a minute to compile a step of this many shapes.
    Case(tensors=_TENSORS, spacing="geometric", optax=True, long=True),
    Case(LEVEL_WITH_TORCH, tensors=_TENSORS, spacing="geometric", device="cuda"),
)
def adamw_many(tensors: int, spacing: str, optax: bool = False, device: str = "cpu") -> Contest:
    """`AdamW` over many float32 tensors, of 64 to 50,000 elements, in a random order."""
    sizes = _SPACINGS[spacing](64, 50_000, tensors).round().astype(int)
    weights = Weights(np.random.default_rng(0).permutation(sizes).tolist(), device)

    def ours(params: list[Any]) -> Any:
        return fastopt.AdamW(params, lr=LR, weight_decay=WEIGHT_DECAY)

    def through_torch(_: Any, params: list[Any]) -> Any:
        from fastopt.interop.torch import AdamW

        return AdamW(params, lr=LR, weight_decay=WEIGHT_DECAY)

    return Contest(
        lambda: fastopt_trial(weights, ours, "exp_avg"),
        rivals=[
            torch_rival(weights, through_torch, "exp_avg", name=THROUGH_TORCH),
            torch_rival(weights, _fused_adamw, "exp_avg"),
            *(optax_rivals(weights, _optax_adamw, "mu") if optax else []),
        ],
        generic=weights.suit_generic,
        limit=weights.limit(updates=3),
        exact=lambda: _first_adam_step(weights, WEIGHT_DECAY),
    )


@operation(Case(n=MEDIUM), Case(ShareOfLimit(0.8), NO_TEMPORARY, n=LARGE), _on_a_card())
def yellowfin(n: int, device: str = "cpu") -> Contest:
    """A float32 `YellowFin` step: a pass over the gradient and its average, then the update."""
    weights = Weights([n], device)
    return Contest(
        lambda: fastopt_trial(weights, lambda params: fastopt.YellowFin(params, lr0=LR), None),
        generic=weights.suit_generic,
        limit=weights.limit(reads_first=2, updates=3),
        exact=lambda: [weights.sample(weights.params) - LR * weights.sample(weights.grads)],
    )


def _fused_adamw(optim: Any, params: list[Any]) -> Any:
    return optim.AdamW(params, lr=LR, weight_decay=WEIGHT_DECAY, fused=True)


def _optax_adamw(optax: Any) -> Any:
    return optax.adamw(LR, weight_decay=WEIGHT_DECAY)


def _first_adam_step(weights: Weights, decay: float = 0.0, grad_scale: float = 1.0) -> list[Any]:
    """The parameters and the first moment. At t = 1 the corrected moments are g and g²."""
    x, g = weights.sample(weights.params), grad_scale * weights.sample(weights.grads)
    return [x - LR * (g / (np.abs(g) + EPS) + decay * x), (1 - BETA1) * g]
