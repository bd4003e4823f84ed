"""`python -m bench.beyond_32_bits` steps an array of over 2³¹ elements, in 9 GB."""

import time

import numpy as np

import fastopt

N = 2**31 + 1001
MARKED = [0, 2**31 - 1, 2**31, N - 1]


def main() -> None:
    # Pages that are only read stay shared, so the gradient takes almost no memory.
    x, grad = np.ones(N, "float32"), np.zeros(N, "float32")
    grad[MARKED] = 2
    optimizer = fastopt.SGD(x, lr=0.5, weight_decay=0.5, max_grad_norm=2.0)
    started = time.perf_counter()
    info = optimizer.step(grad)
    seconds = time.perf_counter() - started

    marked = x[MARKED].tolist()
    x[MARKED] = 0.75
    found = (info.grad_norm, marked, float(x.min()), float(x.max()))
    if found != (4, [0.25] * 4, 0.75, 0.75):
        raise SystemExit(f"Wrong: the norm, the marked elements and the others' range are {found}")
    print(f"A clipped SGD step on {N:,} elements took {seconds:.1f} s, and every element is right.")


if __name__ == "__main__":
    main()
