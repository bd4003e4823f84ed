"""How often the studies' 95% intervals hold the truth, and how often the bias test cries wolf.

    python examples/interval_coverage.py points [--text-messages CSV]
    python examples/interval_coverage.py paths [--steps N --lr RATE]
    python examples/interval_coverage.py bias    # needs scikit-learn
    python examples/interval_coverage.py sizes

docs/study-methods.md has the results.
"""

import argparse
import warnings

import numpy as np

from fastopt import studies

UNBIASED = ("score", "boundary")
QUANTITIES = ("mean_variance", "norm_variance", "mean_variance_ratio")
COLUMNS = ("mean variance held", "norm variance held", "ratio held", "warned")
COLUMNS += ("missed with no warning", "false alarms", "reparam flagged")


def point(mu, sigma):
    return np.column_stack([mu, np.log(np.expm1(sigma))]).ravel()


def known_points(text_messages):
    """Yield a name, a problem, a point, and the three estimators' mean variances, if known."""
    yield "one jump", studies.OneJump(), [0.0], (76.74722, 1.0, 1.0)
    yield "oblique jump", studies.ObliqueJump(), studies.ObliqueJump().x0, None
    if text_messages:
        counts = np.loadtxt(text_messages, delimiter=",", skiprows=1, usecols=1)
        problem = studies.ChangePoint(counts, stride=2)
        fitted = point([3.2, 2.9, -0.4], [0.1, 0.1, 0.3])
        # By quadrature: at the start, no feasible number of samples would be precise enough.
        yield "text, near the fit", problem, fitted, (3300315, 698.258, 4441.50)
        yield "text, at the start", problem, problem.x0, (1415780, 147402.2, 163593.6)


def truths(results, mean_variances=None):
    """Each quantity's true value. What is not known is the mean of the results given."""
    truth = {
        (name, quantity): np.mean([getattr(result[name], quantity).value for result in results])
        for name in results[0]
        for quantity in QUANTITIES[:2]
    }
    for name, value in zip(results[0], mean_variances or (), strict=False):
        truth[name, "mean_variance"] = value
    for name in ("reparam", "boundary"):
        ratio = truth[name, "mean_variance"] / truth["score", "mean_variance"]
        truth[name, "mean_variance_ratio"] = ratio
    return truth


def print_row(case, size, results, truth):
    held, silent_misses, warned = {quantity: [] for quantity in QUANTITIES}, [], []
    for result in results:
        doubted = {name for name in result for text in result.warnings if repr(name) in text}
        warned += [name in doubted for name in result]
        for (name, quantity), value in truth.items():
            _, low, high = getattr(result[name], quantity)
            held[quantity].append(low <= value <= high)
            involved = {name, "score"} if quantity.endswith("ratio") else {name}
            silent_misses.append(not (low <= value <= high or involved & doubted))
    alarms = [result[name].bias_p_value < 0.05 for result in results for name in UNBIASED]
    found = [result["reparam"].bias_p_value < 0.05 for result in results]
    shares = [*held.values(), warned, silent_misses, alarms, found]
    print_cells(case, size, *(f"{np.mean(share):.1%}" for share in shares))


def print_cells(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*titles):
    print_cells(*titles)
    print("|---" * len(titles) + "|")


def at_points(args):
    print_header("problem", "size", *COLUMNS)
    for case, problem, x, mean_variances in known_points(args.text_messages):
        options = {"reference": problem.gradient, "batched": True, "progress": False}
        estimators = problem.batched_estimators
        large = studies.measure(
            estimators, x, n_samples=10_000 * args.repeats, seed=args.repeats, **options
        )
        truth = truths([large], mean_variances)
        for n in (16, 100, 1000, 10_000):
            results = [
                studies.measure(estimators, x, n_samples=n, seed=seed, **options)
                for seed in range(args.repeats)
            ]
            print_row(case, f"{n:,} samples", results, truth)


def along_paths(args):
    print_header("problem", "size", *COLUMNS)
    coal = studies.ChangePoint(studies.coal_disasters())
    for case, problem in {"oblique jump": studies.ObliqueJump(), "coal disasters": coal}.items():
        options = {"reference": problem.gradient, "batched": True, "progress": False}
        options |= {"lr": args.lr, "maximize": True, "record_every": args.steps}
        results = {
            replicates: [
                studies.compare(
                    problem.batched_estimators,
                    problem.x0,
                    args.steps,
                    replicates=replicates,
                    seed=replicates * args.repeats + repeat,
                    **options,
                )
                for repeat in range(args.repeats)
            ]
            for replicates in (3, 8)
        }
        truth = truths(results[3] + results[8])
        for replicates, repeats in results.items():
            print_row(case, f"{replicates} replicates", repeats, truth)


def awkward_estimators():
    """Yield a name, a batched estimator and the gradient that it should average."""
    from scipy.special import expit
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, weights = digits.data / 16, 0.1 * np.random.default_rng(0).standard_normal(64)
    rows = (expit(images @ weights) - (digits.target > 4))[:, None] * images
    clipped = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1)

    def rare(x, rng, k):
        return 1e3 * (rng.random((k, 20)) < 1e-3)

    def buried(x, rng, k):
        return 100 * (rng.random((k, x.size)) < 0.01) + rng.standard_normal((k, x.size))

    def skewed(x, rng, k):
        return rng.lognormal(-4.5, 3, (k, 20))

    yield "digits, one image", lambda x, rng, k: rng.choice(rows, k), rows.mean(axis=0)
    yield "1 draw in 1,000 is not zero", rare, np.ones(20)
    yield "lognormal, σ = 3", skewed, np.ones(20)
    yield "one component, 1 spike in 100, under noise", buried, np.ones(1)
    yield "four such components", buried, np.ones(4)
    yield "digits, clipped (biased)", lambda x, rng, k: rng.choice(clipped, k), rows.mean(axis=0)


def on_awkward_estimators(args):
    sizes = (100, 500, 2000)
    print_header("estimator", *(f"{n:,} samples" for n in sizes))
    for case, grad, exact in awkward_estimators():
        options = {"reference": lambda x, exact=exact: exact, "batched": True, "progress": False}
        cells = []
        for n in sizes:
            verdicts = [
                studies.measure({"g": grad}, exact, n_samples=n, seed=seed, **options)[
                    "g"
                ].bias_verdict
                for seed in range(args.repeats)
            ]
            shares = (verdicts.count(word) / args.repeats for word in ("biased", "inconclusive"))
            cells.append("{:.1%} / {:.1%}".format(*shares))
        print_cells(case, *cells)


def even(rng, size):
    return rng.standard_normal(size)


def lopsided(rng, size):
    """Half of the variance lies along (1, ..., 1), and that half is skewed."""
    return (rng.standard_normal(size) + rng.exponential() - 1) / 2**0.5


def sizes_held(noise, size, n_samples, repeats, biases=(0, 0.1, 1), reference=np.ones_like):
    """For each bias, the shares of three intervals that held the truth, and of convictions.

    The exact gradient is 1 in each component, and the noise has a variance of 1 in each.
    """
    estimators = {str(bias): lambda x, rng, b=bias: 1 + b + noise(rng, size) for bias in biases}
    if reference == "noisy":
        estimators["noisy"] = lambda x, rng: 1 + noise(rng.spawn(1)[0], size)
    held = np.zeros((len(biases), 4))
    for seed in range(repeats):
        options = {"n_samples": n_samples, "reference": reference, "progress": False}
        study = studies.measure(estimators, np.zeros(size), seed=seed, **options)
        for row, bias in zip(held, biases, strict=True):
            found = study[str(bias)]
            intervals = found.relative_bias, found.mean_squared_error(10), found.noise_scale
            truths = bias, bias**2 + 1 / 10, 1 / (1 + bias) ** 2
            row[:3] += [a.low <= b <= a.high for a, b in zip(intervals, truths, strict=True)]
            row[3] += found.bias_verdict == "biased"
    return dict(zip(biases, held / repeats, strict=True))


def of_sizes(args):
    titles = ("relative bias held", "mean squared error held", "noise scale held", "called biased")
    print_header("noise", "components", "samples", "bias", *titles)
    for noise in (even, lopsided):
        for size, n in [(2, 16), (2, 200), (10_000, 16), (10_000, 100)]:
            for bias, shares in sizes_held(noise, size, n, args.repeats).items():
                cells = (f"{share:.0%}" for share in shares)
                print_cells(noise.__name__, f"{size:,}", str(n), f"{bias:.0%}", *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    kinds = {"points": at_points, "paths": along_paths, "bias": on_awkward_estimators}
    kinds |= {"sizes": of_sizes}
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("--repeats", type=int, default=400)
    parser.add_argument("--text-messages", metavar="CSV", help="74 rows of day,count")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--lr", type=float, default=0.1)
    args = parser.parse_args()
    warnings.simplefilter("ignore", studies.ReliabilityWarning)
    kinds[args.kind](args)


if __name__ == "__main__":
    main()
