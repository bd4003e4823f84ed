"""Every kernel that cuts its work into blocks, tiles or chunks, at sizes on and beside the cuts.

The data lie between 1 and 2, so an element that is dropped or taken twice moves a sum by far more
than rounding does. `generic`, which has none of these cuts, gives the right values.
"""

import importlib
import pkgutil

import numpy as np
import pytest

import fastopt
from fastopt_kernels import cpu
from fastopt_kernels.cpu import threads
from fastopt_kernels.interface.groups import GROUPS, Segments
from fastopt_kernels.interface.products import PRODUCTS
from tests.support.backends import Backend, only


def beside(*cuts):
    return [cut + offset for cut in cuts for offset in (-1, 0, 1)]


def data(backend, *shape, seed=0):
    return backend.array(1 + np.random.default_rng(seed).random(shape))


def tensors(backend, n, seed=0):
    """The second starts on element n of them all, and the last on element 2n."""
    return [data(backend, size, seed=seed + i) for i, size in enumerate([n, 1, 0, n - 1, 3])]


def steps(backend, n):
    x, g, m, v = (data(backend, n, seed=seed) for seed in range(4))
    fastopt.adam_step(x, g, m, v, step=1)
    params = tensors(backend, n)
    fastopt.Adam(params, lr=0.1).step(tensors(backend, n, seed=9))
    return x, m, v, *params


def norms(backend, n):
    grads = tensors(backend, n)
    return fastopt.clip_by_global_norm(grads, 1.0), *grads


def yellowfin(backend, n):
    params = tensors(backend, n)
    optimizer = fastopt.YellowFin(params, preset="classic")
    for seed in (10, 20, 30):
        optimizer.step(tensors(backend, n, seed))
    return optimizer.lr, optimizer.momentum, *params


def statistics(backend, n):
    stats = fastopt.gradient_stats(data(backend, 6, n))
    return stats.mean, stats.variance, stats.mean_variance, stats.norm_variance


def pairs(backend, m, n):
    S = data(backend, m, n) - 1.4
    return S, S * data(backend, n, seed=1)


def lbfgs(backend, n):
    (S, Y), H = pairs(backend, 4, n), fastopt.LBFGS(n, memory=3)
    assert all(H.update(S[i], Y[i]) for i in range(4))
    return H @ S[0], fastopt.lbfgs_hv(S, Y, S[0])


def damping(backend, n):
    return fastopt.modified_damping(data(backend, n), -data(backend, n, seed=1), mu=0.5)[:2]


def minimize(backend, n):
    weights = data(backend, n, seed=1)
    weights[n - 1 :] = 9  # The gradient's largest entry is its last.

    def bowl(x):
        return (weights * x * x).sum() / 2, weights * x

    result = fastopt.minimize(bowl, data(backend, n), jac=True, maxiter=3)
    return result.x, result.jac, result.nfev


def bfgs(backend, n):
    (S, Y), H = pairs(backend, 2, n), backend.array(np.eye(n))
    assert all(fastopt.bfgs_update(H, S[i], Y[i]) for i in range(2))
    return H, fastopt.powell_damping(-S[0], Y[0], H).s


def packed_bfgs(backend, n):
    (S, Y), H = pairs(backend, 2, n), fastopt.BFGS(n)
    assert all(H.update(S[i], Y[i]) for i in range(2))
    return H @ S[0], H.todense()


def kbfgs(backend, n):
    layers = [(data(backend, n, 3), data(backend, n)), (data(backend, 3, n), data(backend, 3))]
    passes = iter(
        (
            0.0,
            [
                [data(backend, 5, k, seed=seed + i) - 1.5 for i, k in enumerate(widths)]
                for widths in ((3, n, n), (n, 3, 3))
            ],
        )
        for seed in range(0, 40, 10)
    )
    optimizer = fastopt.KBFGS(layers, lr=0.1, dtype="float64")
    for _ in range(2):
        optimizer.step(passes.__next__)
    return *layers[0], *layers[1]


def products(backend, n):
    kernels, A = backend.kernels(PRODUCTS), data(backend, n, 2731)
    x, b, narrow = data(backend, 2731, seed=1), data(backend, n, seed=2), A.astype("float32")
    z, gradient = kernels.dense_gradient(A, x, b, False)
    return z, gradient, kernels.dense_product(narrow, x), kernels.dense_adjoint(narrow, b)


def groups(backend, n):
    kernels, results = backend.kernels(GROUPS), []
    for sizes in (np.ones(n, int), 1 + np.arange(n) % 4):
        cuts, values = Segments(np.r_[0, sizes.cumsum()], backend.xp), data(backend, sizes.sum())
        results += [kernels.group_norms(values, cuts)]
        results += [kernels.dual_step(values, values, 0.5, cuts, data(backend, n, seed=1))]
    return results


# With the sizes for every back end, and those that only matter to the CPU's blocks.
CALLS = {
    steps: (beside(16, 4096), []),
    norms: (beside(4096), beside(16384, 32768)),
    yellowfin: (beside(4096), beside(16384)),
    statistics: (beside(256), beside(4096, 8192)),
    lbfgs: (beside(1024), beside(2048, 4096, 1 << 18)),
    damping: (beside(1024), beside(4096, 8192)),
    minimize: (beside(1024), beside(2048)),
    bfgs: ([3, 4, 5, 33], beside(128, 256)),
    packed_bfgs: ([4, 5, 65], beside(128, 512)),
    kbfgs: ([17], beside(256, 512)),
    products: ([33], [*beside(96, 192), 195]),
    groups: (beside(32, 256), []),
}


@pytest.fixture
def always_threaded(monkeypatch):
    count = threads.thread_count(2**40, 1)
    for module in pkgutil.iter_modules(cpu.__path__):
        module = importlib.import_module(f"{cpu.__name__}.{module.name}")
        if hasattr(module, "thread_count"):
            monkeypatch.setattr(module, "thread_count", lambda *_: count)


@only("cpu", "cuda-forwards", "cuda-card")
@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__name__)
def test_no_element_is_dropped_or_taken_twice(backend, always_threaded, call):
    everywhere, on_the_host = CALLS[call]
    for n in everywhere + ([] if backend.on_device else on_the_host):
        with fastopt.use_backend("generic"):
            expected = call(Backend("generic"), n)
        for found, right in zip(call(backend, n), expected, strict=True):
            found = found.get() if hasattr(found, "get") else found
            tolerance = 1e-10 * np.max(np.abs(right), initial=0)
            np.testing.assert_allclose(found, right, rtol=0, atol=tolerance, err_msg=f"n = {n}")


def test_a_tensor_that_starts_on_a_blocks_last_element_counts(backend):
    assert fastopt.global_norm([backend.array(np.zeros(16383)), backend.array([5.0])]) == 5
