"""Pick the strength of an overlapping group lasso by cross-validation, on raw measurements.

scikit-learn's breast cancer data give ten properties of cell nuclei, each as a mean, a standard
error and a worst value. Their sizes run from 0.001 to 4000. There is a group for each property and
one for each statistic, so a column can enter the model through either.

python examples/sparse_cross_validation.py --output cross_validation.png
"""

import argparse

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_breast_cancer

from fastopt import primal_dual

STATISTICS = ["all means", "all standard errors", "all worst values"]


def fit(A, b, penalty, **keywords):
    results = primal_dual.path(A, b, penalty, loss="logistic", intercept=True, **keywords)
    for result in results:
        if not result.success:
            raise SystemExit(result.message)
    return results


def held_out_losses(A, b, penalty, lams, folds):
    """The mean log loss for each fold and each strength."""
    n, losses = len(b), []
    for held in np.array_split(np.random.default_rng(0).permutation(n), folds):
        kept = np.delete(np.arange(n), held)
        # The loss is a sum, so fewer samples take a weaker penalty.
        results = fit(A[kept], b[kept], penalty, lams=lams * kept.size / n)
        margins = np.array([b[held] * (A[held] @ r.x + r.intercept) for r in results])
        losses.append(np.logaddexp(0, -margins).mean(axis=1))
    return np.array(losses)


def draw(lams, losses, sizes, names, best):
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    mean, error = losses.mean(axis=0), losses.std(axis=0, ddof=1) / np.sqrt(len(losses))
    left.semilogx(lams, mean)
    left.fill_between(lams, mean - error, mean + error, alpha=0.25)
    left.set(title="Held-out log loss, ± one standard error", ylim=(0, None))
    for name, size in zip(names, sizes.T, strict=True):
        if size[best:].any():
            style = {"label": name} if size[best] else {"color": "0.8", "zorder": 0}
            right.semilogx(lams, size, **style)
    right.set(title="Spread of each group's part of the log odds", ylim=(0, 2 * sizes[best].max()))
    right.legend(title="In the chosen model", fontsize="small", loc="upper left")
    for axes in (left, right):
        axes.axvline(lams[best], color="black", linestyle=":")
        axes.set(xlabel="strength λ", xlim=(lams[0], lams[-1]))
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--strengths", type=int, default=50)
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--output", default="sparse_cross_validation.png")
    args = parser.parse_args()

    data = load_breast_cancer()
    A, b = data.data, 2.0 * data.target - 1
    table = np.arange(30).reshape(3, 10)
    groups = [*table.T, *table]
    names = [name.removeprefix("mean ") for name in data.feature_names[:10]] + STATISTICS
    # A weight in the units of its group's columns lets large and small columns compete fairly.
    weights = [np.linalg.norm(A[:, group].std(axis=0)) for group in groups]
    penalty = primal_dual.LatentGroupLasso(1.0, groups, weights=weights)

    results = fit(A, b, penalty, n_lams=args.strengths, lam_ratio=1e-4)
    lams = np.array([result.lam for result in results])
    losses = held_out_losses(A, b, penalty, lams, args.folds)
    best = losses.mean(axis=0).argmin()

    cuts = np.cumsum([len(group) for group in groups])[:-1]
    sizes = np.array(
        [
            [
                (A[:, group] @ v).std()
                for group, v in zip(groups, np.split(r.latent, cuts), strict=True)
            ]
            for r in results
        ]
    )
    print(f"λ = {lams[best]:.3g} has the least held-out log loss, {losses[:, best].mean():.3f}")
    print("Left out:", ", ".join(names[k] for k in results[best].zero_blocks))
    draw(lams, losses, sizes, names, best).savefig(args.output, dpi=100)


if __name__ == "__main__":
    main()
