"""Plot how fast each primal-dual method closes the gap on an overlapping group lasso.

python examples/primal_dual_convergence.py --output convergence.png
"""

import argparse

import numpy as np
from matplotlib.figure import Figure

from fastopt import primal_dual

# Each method's keywords and line style.
METHODS = {
    "nested": ({"method": "nested"}, "-"),
    "restarted": ({"method": "restarted"}, "-"),
    "fb, Loris-Verhoeven": ({"method": "fb"}, "--"),
    "fb, averaged": ({"method": "fb", "average": True}, "--"),
    "fbf": ({"method": "fbf"}, "--"),
    "accelerated, bounded": ({"method": "accelerated"}, "-."),
    "accelerated, unbounded": ({"method": "accelerated", "bounded": False}, "-."),
    "stochastic, 20% of samples": ({"method": "stochastic", "seed": 0}, ":"),
}
SMALLEST_GAP = 1e-10


def overlapping_groups(n, count, rng):
    """Groups of 100 variables, of which neighbours share 10. Early variables matter most."""
    groups = [range(90 * k, 90 * k + 100) for k in range(count)]
    j = np.arange(groups[-1].stop)
    A = rng.standard_normal((n, j.size))
    b = A @ ((-1.0) ** j * np.exp(-j / 100)) + rng.standard_normal(n)
    return A, b, groups


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=250)
    parser.add_argument("--groups", type=int, default=5)
    parser.add_argument("--lam", type=float, default=1.0)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--output", default="primal_dual_convergence.png")
    args = parser.parse_args()

    A, b, groups = overlapping_groups(args.samples, args.groups, np.random.default_rng(0))
    penalty = primal_dual.GroupLasso(args.lam, groups)
    best = primal_dual.solve(A, b, penalty, tol=SMALLEST_GAP / 10, maxiter=100_000)
    if not best.success:
        raise SystemExit(f"No optimum to measure from. {best.message}")

    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, (keywords, style) in METHODS.items():
        history = primal_dual.solve(
            A, b, penalty, tol=SMALLEST_GAP, maxiter=args.steps, check_every=1, **keywords
        ).history
        gaps = history.fun / best.fun - 1
        axes.loglog(history.step[1:], np.maximum(gaps[1:], SMALLEST_GAP / 10), style, label=name)
        print(f"{name:28} gap {max(gaps[-1], 0):.1e} after {history.step[-1]} steps")
    axes.set(xlabel="step", ylabel="relative gap, F(x) / F* − 1", xlim=(1, args.steps))
    axes.set_ylim(bottom=SMALLEST_GAP)
    axes.set_title(f"Overlapping group lasso, {A.shape[0]} × {A.shape[1]}, λ = {args.lam:g}")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    figure.savefig(args.output, dpi=100)


if __name__ == "__main__":
    main()
