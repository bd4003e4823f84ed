"""First-order steps, norms and optimizers, in float32 unless `dtype` says otherwise."""

import itertools
from functools import partial
from typing import Any, Literal

import numpy as np

import fastopt
from fastopt_bench.operations._optimizers import (
    Stored,
    Weights,
    fastopt_trial,
    jax_copies,
    jitted,
    optax_rivals,
    torch_rival,
    with_optax,
)
from fastopt_bench.operations._rules import (
    LARGE,
    LEVEL_WITH_TORCH,
    LR,
    MEDIUM,
    NO_TEMPORARY,
    RULES,
    RuleRow,
    Timing,
    on_a_card,
    pytorch_class,
)
from fastopt_bench.registry import Case, Contest, Operation, Rival, Size, Trial, operation
from fastopt_bench.targets import ShareOfLimit, Speedup

WEIGHT_DECAY, MAX_NORM = 1e-2, 1.0
BETA1, BETA2, EPS = 0.9, 0.999, 1e-8
THROUGH_TORCH = "fastopt.interop.torch"
_our_adamw = partial(fastopt.AdamW, lr=LR, weight_decay=WEIGHT_DECAY)


@operation(Case(n=MEDIUM), Case(NO_TEMPORARY, n=LARGE), on_a_card())
def adam_moments(n: int, dtype: Stored = "float32", device: str = "cpu") -> Contest:
    """Adam's two moments, beside PyTorch's in-place operations and jitted optax."""
    weights = Weights([n], dtype, device)

    def sampled(*moments: Any) -> list[Any]:
        return [weights.sample([moment]) for moment in moments]

    def ours() -> Trial:
        (grad,), m, v = weights.copies(weights.grads), weights.moment(), weights.moment()
        rounding: dict[str, Any] = {"step": 1} if dtype == "bfloat16" else {}
        return Trial(lambda: fastopt.adam_moments(grad, m, v, **rounding), lambda: sampled(m, v))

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

        zeros = jax_copies([np.zeros_like(weights.grads[0])] * 2)
        return jitted(step, zeros, weights.grads, lambda m: sampled(*map(np.asarray, m)))

    def exact() -> list[Any]:
        g = weights.sample(weights.grads)
        return [(1 - BETA1) * g, (1 - BETA2) * g * g]

    return weights.contest(
        ours,
        rivals=[Rival("torch", pytorch, needs=["torch"]), *with_optax(weights, jitted_optax)],
        limit=weights.limit(moments=2, params=False),
        exact=exact,
    )


def _step_function(
    rule: RuleRow, timing: Timing, n: int, dtype: Stored = "float32", device: str = "cpu"
) -> Contest:
    weights, keywords = Weights([n], dtype, device), {"lr": LR, **timing.keywords}
    starts = rule.slots(keywords)
    step_function = getattr(fastopt, f"{rule.name.lower()}_step")

    def ours() -> Trial:
        x, grad = weights.copies(weights.params + weights.grads)
        slots, steps = [weights.moment(start) for start in starts.values()], itertools.count(1)
        return Trial(
            lambda: step_function(x, grad, *slots, step=next(steps), **keywords),
            lambda: [weights.sample([x]), weights.sample(slots[:1])],
        )

    def pytorch(_: Any, params: list[Any]) -> Any:
        return pytorch_class(rule.name)(params, **keywords, **timing.fastest[device])

    def exact() -> list[Any]:
        x, grad = weights.sample(weights.params), weights.sample(weights.grads)
        slots = [np.full_like(x, start) for start in starts.values()]
        with fastopt.use_backend("generic"):
            step_function(x, grad, *slots, step=1, **keywords)
        return [x, slots[0]]

    return weights.contest(
        ours,
        rivals=[
            torch_rival(weights, pytorch, next(iter(starts))),
            *optax_rivals(weights, timing.optax, timing.optax_slot),
        ],
        limit=weights.limit(moments=len(starts)),
        exact=exact,
    )


for _rule in RULES:
    if _rule.timing:
        _name, _build = f"{_rule.name.lower()}_step", partial(_step_function, _rule, _rule.timing)
        _options = "".join(f" with {key} {value}" for key, value in _rule.timing.keywords.items())
        _caption = f"A step of {_rule.name}{_options}, beside PyTorch's fastest and optax."
        globals()[_name] = Operation(_name, "first_order", _caption, _build, _rule.timing.cases)


@operation(Case(n=MEDIUM), Case(n=LARGE), on_a_card())
def global_norm(n: int, dtype: Stored = "float32", device: str = "cpu") -> Contest:
    """A gradient's norm. fastopt sums in float64, whatever the dtype, and the rivals do not."""
    weights = Weights([n], dtype, device)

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
    return weights.contest(
        ours,
        rivals=[
            Rival("torch", pytorch, needs=["torch"]),
            *with_optax(weights, jitted_optax),
            *([blas] if device == "cpu" and dtype in ("float32", "float64") else []),
        ],
        limit=weights.reading_limit(),
        exact=weights.grad_norm,
    )


@operation(Case(Speedup(1.3, over="torch"), NO_TEMPORARY, n=LARGE), on_a_card(LEVEL_WITH_TORCH))
def clipped_adamw(n: int, dtype: Stored = "float32", device: str = "cpu") -> Contest:
    """`AdamW` with `max_grad_norm`, beside `clip_grad_norm_` and then the fused step."""
    weights = Weights([n], dtype, device)

    def chain(optax: Any) -> Any:
        return optax.chain(optax.clip_by_global_norm(MAX_NORM), _optax_adamw(optax))

    return weights.contest(
        lambda: fastopt_trial(weights, partial(_our_adamw, max_grad_norm=MAX_NORM), "exp_avg"),
        rivals=[
            torch_rival(weights, _fused_adamw, "exp_avg", clip_to=MAX_NORM),
            *optax_rivals(weights, chain, "mu"),
        ],
        limit=weights.limit(reads_first=1, moments=2),
        exact=lambda: _first_adam_step(
            weights, WEIGHT_DECAY, grad_scale=min(1, MAX_NORM / weights.grad_norm())
        ),
    )


_TENSORS = Size(200, tiny=2)
_through_torch = partial(Speedup, over="torch", of=THROUGH_TORCH)


@operation(
    Case(Speedup(1.8, over="torch"), _through_torch(1.5), tensors=_TENSORS, spacing="geometric"),
    # These outgrow the cache, and even the limit is not 1.8 times as fast as PyTorch.
    Case(ShareOfLimit(0.8), _through_torch(1.3), tensors=_TENSORS, spacing="even"),
    # XLA takes a quarter of a minute to compile a step of this many shapes.
    Case(tensors=_TENSORS, spacing="geometric", optax=True, long=True),
    Case(LEVEL_WITH_TORCH, tensors=_TENSORS, spacing="geometric", device="cuda"),
)
def adamw_many(
    tensors: int,
    spacing: Literal["geometric", "even"],
    optax: bool = False,
    dtype: Stored = "float32",
    device: str = "cpu",
) -> Contest:
    """`AdamW` over many tensors, of 64 to 50,000 elements, in a random order."""
    spaced = np.geomspace if spacing == "geometric" else np.linspace
    sizes = spaced(64, 50_000, tensors).round().astype(int)
    weights = Weights(np.random.default_rng(0).permutation(sizes).tolist(), dtype, device)

    def through_torch(_: Any, params: list[Any]) -> Any:
        from fastopt.interop.torch import AdamW

        return AdamW(params, lr=LR, weight_decay=WEIGHT_DECAY)

    return weights.contest(
        lambda: fastopt_trial(weights, _our_adamw, "exp_avg"),
        rivals=[
            torch_rival(weights, through_torch, "exp_avg", name=THROUGH_TORCH),
            torch_rival(weights, _fused_adamw, "exp_avg"),
            *(optax_rivals(weights, _optax_adamw, "mu") if optax else []),
        ],
        limit=weights.limit(moments=2),
        exact=lambda: _first_adam_step(weights, WEIGHT_DECAY),
    )


@operation(
    Case(Speedup(1.6, over="torch"), n=MEDIUM, dtype="bfloat16"),
    Case(Speedup(1.4, over="torch"), NO_TEMPORARY, n=LARGE, dtype="bfloat16"),
    Case(Speedup(1.2, over="torch"), NO_TEMPORARY, n=LARGE, dtype="float32"),
    Case(LEVEL_WITH_TORCH, n=LARGE, dtype="bfloat16", device="cuda"),
)
def adamw_bfloat16_moments(
    n: int, dtype: Literal["float32", "bfloat16", "float16"], device: str = "cpu"
) -> Contest:
    """`AdamW` with bfloat16 moments, beside PyTorch's fused step with every array in `dtype`."""
    weights = Weights([n], dtype, device, moment_dtype="bfloat16")
    return weights.contest(
        lambda: fastopt_trial(weights, partial(_our_adamw, moment_dtype="bfloat16"), "exp_avg"),
        rivals=[torch_rival(weights, _fused_adamw, "exp_avg")],
        limit=weights.limit(moments=2),
        exact=lambda: _first_adam_step(weights, WEIGHT_DECAY),
    )


@operation(Case(n=MEDIUM), Case(ShareOfLimit(0.8), NO_TEMPORARY, n=LARGE), on_a_card())
def yellowfin(
    n: int, dtype: Literal["float32", "float64"] = "float32", device: str = "cpu"
) -> Contest:
    """A `YellowFin` step: a pass over the gradient and its average, then the update."""
    weights = Weights([n], dtype, device)
    return weights.contest(
        lambda: fastopt_trial(weights, lambda params: fastopt.YellowFin(params, lr0=LR), None),
        limit=weights.limit(reads_first=2, moments=2),
        exact=lambda: [weights.sample(weights.params) - LR * weights.sample(weights.grads)],
    )


def _fused_adamw(optim: Any, params: list[Any]) -> Any:
    return optim.AdamW(params, lr=LR, weight_decay=WEIGHT_DECAY, fused=True)


def _optax_adamw(optax: Any) -> Any:
    return optax.adamw(LR, weight_decay=WEIGHT_DECAY)


def _first_adam_step(weights: Weights, decay: float, grad_scale: float = 1.0) -> list[Any]:
    """The parameters and the first moment. At t = 1 the corrected moments are g and g²."""
    x, g = weights.sample(weights.params), grad_scale * weights.sample(weights.grads)
    return [x - LR * (g / (np.abs(g) + EPS) + decay * x), (1 - BETA1) * g]
