"""Learn an inverse Hessian from noisy curvature pairs, with and without damping.

When the change in the gradient is mostly noise, some pairs show almost no curvature, and each of
those inflates H. Skipping pairs with s·y ≤ 0 does not help; `double_damping` does.

    python examples/noisy_curvature.py --noise 3
"""

import argparse
from collections import Counter

import numpy as np

import fastopt


def learn(hessian, *, updates, noise, damped):
    """A dense and a limited-memory inverse of `hessian`, and what became of the dense updates."""
    rng, n = np.random.default_rng(0), len(hessian)
    dense, limited, statuses = np.eye(n), fastopt.LBFGS(n, memory=50, gamma=1.0), Counter()

    def offered(s, y, H):
        return fastopt.double_damping(s, y, H, mu2=0.5)[:2] if damped else (s, y)

    for _ in range(updates):
        s = rng.standard_normal(n)
        y = hessian @ s + noise * rng.standard_normal(n)
        statuses[fastopt.bfgs_update(dense, *offered(s, y, dense)).name] += 1
        limited.update(*offered(s, y, limited))
    return dense, limited.todense(), statuses


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--updates", type=int, default=200)
    parser.add_argument("--noise", type=float, default=3.0, help="its standard deviation")
    options = vars(parser.parse_args())

    hessian = np.diag(np.linspace(0.5, 2, 10))
    print("The largest eigenvalue of the true inverse is 2.")
    for damped in (False, True):
        dense, limited, statuses = learn(hessian, damped=damped, **options)
        largest = [np.linalg.eigvalsh(H)[-1] for H in (dense, limited)]
        label = "damped" if damped else "undamped"
        print(f"{label:>8}: BFGS {largest[0]:.3g} L-BFGS {largest[1]:.3g} {dict(statuses)}")


if __name__ == "__main__":
    main()
