"""A drop-in for the Adam loop published with Lee, Yu and Yang (NeurIPS 2018)."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fastopt import _checks
from fastopt._workers.errors import SamplingError, UnfitFunctionError, UnsendableError
from fastopt.stochastic.layout import Layout
from fastopt.stochastic.loop import stochastic_adam
from fastopt.stochastic.run import Run, Variances
from fastopt.stochastic.samples import StatedTotal
from fastopt.stochastic.statefulness import Uncopied
from fastopt.stochastic.streams import seed_globals
from fastopt.studies.arrays import host_copy

__all__ = ["adam"]

_Iteration = tuple[int, Any, float, float, list[Any]]


class _History(list[_Iteration]):
    """The original's list, with what the original only printed. Users' pickles name this class."""

    means: dict[str, float]
    seed: int


def adam(
    grad_func: Callable[[Any], Any],
    thts: Any,
    iter_n: int,
    lr: float = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    sample_n_grad: int = 1,
    sample_n_var: int = 0,
    verbose: bool = True,
    misc: Any = None,
    *,
    workers: Any = -1,
    seed: int | None = None,
) -> _History:
    """Maximise by Adam in float64, with the original's arguments and results.

    With g the mean of the first `sample_n_grad` samples, and m and v as in `adam_moments`:

        θ ← θ + lr (√(1 − β₂ᵗ) / (1 − β₁ᵗ)) m / (√v + epsilon)

    Unlike the original, it seeds the global generators anew for each sample, so that workers never
    repeat each other, and it raises `SamplingError` instead of going on with NaN or hanging.

    Args:
        grad_func: Returns one random gradient at θ, drawn from the global generators.
        thts: The first θ.
        iter_n: How many steps to take.
        sample_n_grad: How many samples are averaged for a step.
        sample_n_var: How many are measured. 0 means `sample_n_grad`, and 1 gives variances of 0.
        verbose: Print the variances' means over the run, and show a progress bar on a terminal.
        misc: Unless None, `grad_func` returns `(total, reparam, correction)`. The total drives the
            step as given, and the other two are measured.
        workers: As in `stochastic_adam`. With -1, a function that workers would get wrong, as
            one that keeps state, runs in this process.
        seed: Repeats a run. Seeding the global generators beforehand does not.

    Returns:
        A list of `(t, θ, var_cmp, var_nrm, samples)`. θ is after step t, and the rest before it.
        Its `means` is a dict with the mean "var_cmp" and "var_nrm" and, with `misc`, those names
        after "reparam_" and "correction_". Its `seed` is the seed used.

    Example:
        >>> import fastopt, numpy as np
        >>> def grad_func(thts):
        ...     return 2 - thts + np.random.randn(1)
        >>> history = fastopt.compat.adam(grad_func, [0.0], 200, lr=0.05, sample_n_grad=16,
        ...                               verbose=False, workers=1, seed=0)
        >>> t, thts, var_cmp, var_nrm, samples = history[-1]
        >>> t, thts.round(), len(samples), round(history.means["var_cmp"], 1)
        (200, array([2.]), 16, 1.0)
    """
    _checks.function("grad_func", grad_func)
    driving = _checks.count("sample_n_grad", sample_n_grad)
    measured = _checks.count("sample_n_var", sample_n_var, at_least=0) or driving
    betas = (
        _checks.number("beta1", beta1, at_least=0, below=1),
        _checks.number("beta2", beta2, at_least=0, below=1),
    )
    # The original takes a list of arrays for one array, not for a tree.
    layout, start = Layout.of("thts", host_copy("thts", thts) if type(thts) is list else thts)
    loop = partial(
        stochastic_adam,
        # The original gave every sample to the function itself, whatever state it kept.
        Uncopied(seed_globals(grad_func if misc is None else partial(_with_parts, grad_func))),
        layout.hand_over(start.astype("float64")),
        _checks.count("iter_n", iter_n, at_least=0),
        lr=lr,
        betas=betas,
        eps=_checks.number("epsilon", epsilon, above=0),
        eps_mode="uncorrected",
        maximize=True,
        n_samples=driving,
        n_variance_samples=measured,
        seed=seed,
        progress=None if verbose else False,
        trajectory_every=1,
        keep_samples=True,
    )
    try:
        spread = workers == -1 and max(driving, measured) > 1
        run = _on_workers_if_possible(loop) if spread else loop(workers=workers)
    except BaseException as error:
        if isinstance(so_far := getattr(error, "partial", None), Run):
            error.partial = _history(so_far, measured)  # type: ignore[attr-defined]
        raise
    history = _history(run, measured)
    if verbose:
        for name, mean in history.means.items():
            print(f"mean {name}: {mean:g}")
    return history


def _on_workers_if_possible(loop: Callable[..., Run]) -> Run:
    """The original's workers were forked, so they had things that cannot be sent to ours."""
    try:
        return loop(workers=-1)
    except (UnsendableError, UnfitFunctionError):
        pass
    except SamplingError as error:
        # A fault of the function's own will recur here. One that ends a process must not.
        if error.exit_code is not None or (error.step or 0) > 1:
            raise
    return loop(workers=1)


def _with_parts(grad_func: Callable[[Any], Any], thts: Any) -> StatedTotal:
    result = grad_func(thts)
    try:
        total, reparam, correction = result
    except (TypeError, ValueError):
        raise TypeError("with misc, grad_func must return (total, reparam, correction)") from None
    return StatedTotal(total, {"reparam": reparam, "correction": correction})


def _history(run: Run, measured: int) -> _History:
    sources = {"": Variances(run.mean_variance, run.norm_variance)}
    sources.update({f"{name}_": variances for name, variances in run.parts.items()})
    series = {
        prefix + measure: values if measured > 1 else np.zeros(run.steps)
        for prefix, variances in sources.items()
        for measure, values in zip(("var_cmp", "var_nrm"), variances, strict=True)
    }
    var_cmp, var_nrm = series["var_cmp"].tolist(), series["var_nrm"].tolist()
    history = _History(
        (t, run.trajectory[t], var_cmp[t - 1], var_nrm[t - 1], list(run.samples[t - 1]))
        for t in range(1, run.steps + 1)
    )
    history.means = {
        name: float(values.mean()) if run.steps else math.nan for name, values in series.items()
    }
    history.seed = run.seed
    return history
