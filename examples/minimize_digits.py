"""Fit a softmax classifier to handwritten digits with L-BFGS, in legs that can be resumed.

    python examples/minimize_digits.py [--float32] [--method bfgs] [--checkpoint digits.npz]

The data are the 1,797 images of E. Alpaydin and C. Kaynak (UCI Machine Learning Repository) that
scikit-learn ships. With `--checkpoint`, interrupt the script and run it again: it goes on from the
last leg, and ends with the same bits.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.special import log_softmax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fastopt

LEG = 50  # Iterations between checkpoints.


def cross_entropy(weights, pixels, targets, penalty):
    """The mean loss with a ridge penalty, and its gradient. `weights` has a column a class."""
    log_chances = log_softmax(pixels @ weights, axis=1)
    value = penalty / 2 * np.sum(weights**2) - np.sum(targets * log_chances) / len(pixels)
    gradient = penalty * weights + pixels.T @ (np.exp(log_chances) - targets) / len(pixels)
    return value, gradient


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--method", choices=["lbfgs", "bfgs"], default="lbfgs")
    parser.add_argument("--float32", action="store_true")
    parser.add_argument("--maxiter", type=int, default=2000)
    parser.add_argument("--checkpoint", type=Path, help="a file to save to, and to resume from")
    options = parser.parse_args()

    dtype = "float32" if options.float32 else "float64"
    images, labels = load_digits(return_X_y=True)
    pixels = np.column_stack([images / 16, np.ones(len(images))]).astype(dtype)
    train, test, train_labels, test_labels = train_test_split(pixels, labels, random_state=0)
    targets = np.eye(10, dtype=dtype)[train_labels]

    state = None
    if options.checkpoint and options.checkpoint.exists():
        state = fastopt.load_state(options.checkpoint)
    while True:
        done = state["nit"] if state else 0
        result = fastopt.minimize(
            cross_entropy,
            np.zeros((pixels.shape[1], 10), dtype),
            jac=True,
            args=(train, targets, 1e-4),
            method=options.method,
            maxiter=min(done + LEG, options.maxiter),
            resume=state,
        )
        state = result.state_dict()
        if options.checkpoint:
            fastopt.save_state(options.checkpoint, state)
        accuracy = np.mean((test @ result.x).argmax(axis=1) == test_labels)
        print(f"iteration {result.nit:4}: loss {result.fun:.6f}, test accuracy {accuracy:.1%}")
        unfinished = result.status is fastopt.SolverStatus.OUT_OF_BUDGET
        if not unfinished or result.nit >= options.maxiter:
            break
    print(f"{result.message} after {result.nfev} evaluations")


if __name__ == "__main__":
    main()
