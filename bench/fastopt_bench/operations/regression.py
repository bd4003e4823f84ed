"""The lasso and total variation, as users of scikit-learn and its relatives meet them."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from fastopt import primal_dual
from fastopt_bench.data import normal
from fastopt_bench.operations._gaps import GAP, WITHIN_GAP, judged
from fastopt_bench.registry import Case, Contest, Rival, Size, Trial, operation
from fastopt_bench.targets import AtMost, Speedup

_FOLDS = 5
_WIDE: dict[str, Any] = {"n": Size(200, tiny=30, power=2), "p": Size(5_000, tiny=200, power=2)}
_NEAR_CELER = AtMost("seconds", 1.5, times="celer")


@operation(
    Case(_NEAR_CELER, WITHIN_GAP, **_WIDE, share=0.1),
    Case(_NEAR_CELER, WITHIN_GAP, **_WIDE, share=0.01),
)
def lasso_solve(n: int, p: int, share: float) -> Contest:
    """The lasso to a proved relative gap of 1e-6, at a share of the λ that makes x zero."""
    A = normal((n, p), "float64", seed=0)
    b = A[:, :10].sum(axis=1) + normal(n, "float64", seed=1)
    lam = share * float(abs(b @ A).max())
    optimum = primal_dual.solve(A, b, primal_dual.L1(lam), tol=1e-10, progress=False).fun

    def gap(x: Any) -> float:
        return float((0.5 * np.square(A @ x - b).sum() + lam * abs(x).sum()) / optimum - 1)

    def ours() -> Any:
        return primal_dual.solve(A, b, primal_dual.L1(lam), progress=False).x

    tol = GAP * optimum / float(b @ b)  # celer measures its gap against ‖b‖².

    def celer() -> Any:
        from celer import Lasso

        return Lasso(lam / n, fit_intercept=False, tol=tol).fit(A, b).coef_

    return Contest(
        lambda: judged(ours, gap), rivals=[Rival("celer", lambda: judged(celer, gap), ["celer"])]
    )


@operation(Case(AtMost("seconds", 2, times="LassoCV"), strengths=Size(100, tiny=5)))
def lasso_cross_validation(strengths: int) -> Contest:
    """Five folds of the diabetes data, and a last fit at the best strength, to a gap of 1e-6."""

    def ours(A: Any, b: Any) -> Any:
        n, lasso, errors = len(b), primal_dual.L1(1), np.zeros(strengths)
        (first,) = primal_dual.path(A, b, lasso, n_lams=1, intercept=True, progress=False)
        lams = first.lam * np.geomspace(1, 1e-3, strengths)
        for held in np.array_split(np.arange(n), _FOLDS):
            kept = np.delete(np.arange(n), held)
            fits = primal_dual.path(
                A[kept], b[kept], lasso, lams=lams * kept.size / n, intercept=True, progress=False
            )
            guesses = np.array([fit.x for fit in fits]) @ A[held].T
            guesses += np.array([[fit.intercept] for fit in fits])
            errors += np.square(guesses - b[held]).mean(axis=1)
        best = primal_dual.L1(lams[errors.argmin()])
        return primal_dual.solve(A, b, best, intercept=True, progress=False).x

    def lasso_cv(A: Any, b: Any, tol: float = GAP / 4) -> Any:
        # It measures its gap against ‖b − mean‖², which is two to four times the objective.
        from sklearn.linear_model import LassoCV

        return LassoCV(alphas=strengths, cv=_FOLDS, tol=tol, max_iter=100_000).fit(A, b).coef_

    def on_diabetes(fit: Callable[[Any, Any], Any]) -> Trial:
        from sklearn.datasets import load_diabetes

        A, b = load_diabetes(return_X_y=True)
        return Trial(lambda: fit(A, b))

    return Contest(
        lambda: on_diabetes(ours),
        rivals=[Rival("LassoCV", lambda: on_diabetes(lasso_cv))],
        exact=lambda: on_diabetes(lambda A, b: lasso_cv(A, b, 1e-12)).run(),
        needs=["sklearn"],
    )


@operation(
    Case(Speedup(10, over="fastopt restarted"), WITHIN_GAP, n=Size(10_000, tiny=100), long=True)
)
def total_variation(n: int) -> Contest:
    """Denoising ten flat stretches with λ = 100, beside the first-order method for a sparse A."""
    levels, noise = normal(10, "float64", seed=0), normal(n, "float64", seed=1)
    signal = levels[np.arange(n) * 10 // n] + 0.3 * noise
    edges = np.column_stack([np.arange(n - 1), np.arange(1, n)])
    return _denoising(signal, 100.0, edges)


_AHEAD_OF_RESTARTED = Speedup(1.5, over="fastopt restarted")


@operation(
    Case(_AHEAD_OF_RESTARTED, WITHIN_GAP, graph="image", n=Size(65_536, tiny=100), long=True),
    Case(_AHEAD_OF_RESTARTED, WITHIN_GAP, graph="random", n=Size(20_000, tiny=100), long=True),
)
def graph_denoising(graph: Literal["image", "random"], n: int) -> Contest:
    """Total variation of two rectangles in noise, or of noise on a random graph of degree 6."""
    signal = normal(n, "float64", seed=0)
    if graph == "random":
        edges = np.random.default_rng(1).integers(n, size=(3 * n, 2))
        return _denoising(signal, 0.25, edges[edges[:, 0] != edges[:, 1]])
    side = math.isqrt(n)
    pixels = np.arange(side * side).reshape(side, side)
    across = np.column_stack([pixels[:, :-1].ravel(), pixels[:, 1:].ravel()])
    down = np.column_stack([pixels[:-1].ravel(), pixels[1:].ravel()])
    image = 0.2 * signal[pixels]
    image[side // 5 : 3 * side // 5, side // 4 : 4 * side // 5] += 1
    image[side // 2 : 6 * side // 7, side // 12 : 2 * side // 5] += 0.5
    return _denoising(image.ravel(), 0.2, np.vstack([across, down]))


def _denoising(signal: Any, lam: float, edges: Any) -> Contest:
    from scipy.sparse import eye_array

    def solve(**keywords: Any) -> Any:
        penalty = primal_dual.GraphFusedLasso(lam, edges)
        return primal_dual.solve(
            eye_array(signal.size), signal, penalty, progress=False, **keywords
        )

    optimum = solve(tol=1e-10).fun

    def gap(result: Any) -> float:
        return float(result.fun / optimum - 1)

    def restarted() -> Trial:
        return judged(lambda: solve(method="restarted", maxiter=200_000), gap)

    return Contest(lambda: judged(solve, gap), rivals=[Rival("fastopt restarted", restarted)])
