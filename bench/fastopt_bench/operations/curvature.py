"""The updates and products of BFGS and L-BFGS, and the dampings."""

import itertools
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import fastopt
from fastopt_bench.data import copy_to, normal
from fastopt_bench.limits import byte_limit
from fastopt_bench.registry import GENERIC, Case, Contest, Rival, Size, Sweep, Trial, operation
from fastopt_bench.targets import AtMost, ShareOfLimit, Speedup

Floats = NDArray[Any]
Dtype = Literal["float32", "float64"]

_NEAR_BLAS = AtMost("seconds", 1.2, times="blas")
_ON_A_CARD = (ShareOfLimit(0.9), Speedup(3, over=GENERIC))


def _at_most_vectors(count: int, n: int) -> AtMost:
    """Memory beyond the state: so many float64 vectors, and a little for partial sums."""
    return AtMost("extra_bytes", 8 * n * (count + 0.1) + 10_000)


def _pairs(m: int, n: int, dtype: Dtype) -> tuple[Floats, Floats]:
    """Steps on a quadratic whose Hessian is diagonal, with a condition number of 10."""
    S = normal((m, n), dtype, seed=0)
    return S, S * np.linspace(0.3, 3, n, dtype=dtype)


def _endless(S: Any, Y: Any) -> Iterator[tuple[Any, Any]]:
    return itertools.cycle(zip(S, Y, strict=True))


def scipy_bfgs(n: int) -> Any:
    """SciPy's dense inverse Hessian, starting from the identity."""
    from scipy.optimize import BFGS

    strategy = BFGS(init_scale=1.0)
    strategy.initialize(n, "inv_hess")
    return strategy


def _product_passes(m: int, n: int) -> tuple[Sweep, Sweep]:
    return Sweep(n, reads=2 * m + 1), Sweep(n, reads=2 * m + 1, writes=1)


def _filled(device: str, S: Floats, Y: Floats, memory: int, **options: Any) -> Any:
    """An `LBFGS` that starts from the identity, as SciPy's product does."""
    H = fastopt.LBFGS(S.shape[1], memory=memory, gamma=1.0, **options)
    for s, y in zip(S, Y, strict=True):
        _require(H.update(copy_to(device, s), copy_to(device, y)))
    return H


def _require(status: Any) -> None:
    if not status:
        raise RuntimeError(f"the update was skipped ({status}), so its time would mean nothing")


def _two_loop(S: Floats, Y: Floats, v: Floats) -> Floats:
    q, alphas = v.astype("float64"), []
    wide = [
        (s.astype("float64", copy=False), y.astype("float64", copy=False))
        for s, y in zip(S, Y, strict=True)
    ]
    for s, y in reversed(wide):
        alphas.append(s @ q / (s @ y))
        q -= alphas[-1] * y
    for (s, y), alpha in zip(wide, reversed(alphas), strict=True):
        q += (alpha - y @ q / (s @ y)) * s
    return q


def _torch_two_loop(S: Floats, Y: Floats, v: Floats, device: str, *, prepared: bool) -> Rival:
    """The recursion as `torch.optim.LBFGS` runs it. `prepared` keeps each 1 / s·y between calls."""

    def prepare() -> Trial:
        import torch

        steps, changes = (list(torch.as_tensor(rows, device=device)) for rows in (S, Y))
        start = torch.as_tensor(v, device=device)

        def reciprocals() -> list[Any]:
            return [1 / s.dot(y) for s, y in zip(steps, changes, strict=True)]

        kept = reciprocals()

        def run() -> Any:
            pairs = list(zip(steps, changes, kept if prepared else reciprocals(), strict=True))
            q, alphas = start.clone(), []
            for s, y, rho in reversed(pairs):
                alphas.append(s.dot(q) * rho)
                q.add_(y, alpha=-alphas[-1])
            for (s, y, rho), alpha in zip(pairs, reversed(alphas), strict=True):
                q.add_(s, alpha=alpha - y.dot(q) * rho)
            return q

        return Trial(run)

    return Rival("torch", prepare, needs=["torch"])


@operation(
    Case(Speedup(1.5, over="scipy"), n=Size(100, power=2)),
    Case(Speedup(2.5, over="scipy"), _at_most_vectors(6, 1000), n=Size(1000, power=2)),
    Case(Speedup(2.5, over="scipy"), _at_most_vectors(6, 4000), n=Size(4000, power=2)),
    Case(n=Size(1000, power=2), dtype="float32"),
    Case(*_ON_A_CARD, n=Size(10_000, power=2), device="cuda"),
)
def bfgs_update(n: int, dtype: Dtype = "float64", device: str = "cpu") -> Contest:
    """One update of a dense n × n inverse Hessian, in place."""
    S, Y = _pairs(8, n, dtype)

    def ours() -> Trial:
        H = copy_to(device, np.eye(n, dtype=dtype))
        pairs = _endless(copy_to(device, S), copy_to(device, Y))
        return Trial(lambda: _require(fastopt.bfgs_update(H, *next(pairs))), result=lambda: H)

    def scipy() -> Trial:
        strategy, pairs = scipy_bfgs(n), _endless(S, Y)
        return Trial(lambda: strategy.update(*next(pairs)), result=strategy.get_matrix)

    def exact() -> Floats:
        s, y = S[0].astype("float64"), Y[0].astype("float64")
        cross = np.outer(s, y / (s @ y))
        H: Floats = np.outer(s, s * (1 + y @ y / (s @ y)) / (s @ y))
        H += np.eye(n) - cross - cross.T
        return H

    return Contest(
        ours,
        rivals=[Rival("scipy", scipy)] if (device, dtype) == ("cpu", "float64") else [],
        generic=True,
        limit=byte_limit(
            Sweep(n * n, reads=1), Sweep(n * n, updates=1), dtype=dtype, device=device
        ),
        exact=exact,
    )


@operation(
    Case(n=Size(100, power=2)),
    Case(Speedup(8, over="scipy"), n=Size(1000, power=2)),
    Case(Speedup(8, over="scipy"), n=Size(4000, power=2)),
    Case(*_ON_A_CARD, n=Size(10_000, power=2), device="cuda"),
)
def bfgs_operator(n: int, dtype: Dtype = "float64", device: str = "cpu") -> Contest:
    """An update of a BFGS, and then a product with it."""
    S, Y = _pairs(8, n, dtype)
    v = normal(n, dtype, seed=1)

    def ours() -> Trial:
        H, vector = fastopt.BFGS(n, gamma=1.0), copy_to(device, v)
        pairs = _endless(copy_to(device, S), copy_to(device, Y))

        def run() -> Any:
            _require(H.update(*next(pairs)))
            return H @ vector

        return Trial(run)

    def scipy() -> Trial:
        strategy, pairs = scipy_bfgs(n), _endless(S, Y)

        def run() -> Any:
            strategy.update(*next(pairs))
            return strategy.dot(v)

        return Trial(run)

    passes = Sweep(n * n // 2, reads=1), Sweep(n * n // 2, updates=1)
    return Contest(
        ours,
        rivals=[Rival("scipy", scipy)] if (device, dtype) == ("cpu", "float64") else [],
        generic=device == "cuda",
        limit=byte_limit(*passes, dtype=dtype, device=device),
        exact=lambda: _two_loop(S[:1], Y[:1], v),
    )


@operation(
    Case(_NEAR_BLAS, m=10, n=Size(1_000)),
    Case(_NEAR_BLAS, m=10, n=Size(3_000)),
    Case(_NEAR_BLAS, m=10, n=Size(10_000)),
    Case(_NEAR_BLAS, Speedup(5, over="scipy"), Speedup(3, over="torch"), m=10, n=Size(100_000)),
    Case(
        _NEAR_BLAS,
        Speedup(4, over="scipy"),
        Speedup(1.3, over="torch"),
        _at_most_vectors(1, 2_000_000),
        m=10,
        n=Size(2_000_000),
    ),
    Case(m=100, n=Size(1_000)),
    Case(m=10, n=Size(100_000), dtype="float32"),
    Case(*_ON_A_CARD, m=10, n=Size(5_000_000), device="cuda"),
)
def lbfgs_product(m: int, n: int, dtype: Dtype = "float64", device: str = "cpu") -> Contest:
    """H @ v for an LBFGS that holds m pairs."""
    S, Y = _pairs(m, n, dtype)
    v = normal(n, dtype, seed=1)

    def ours() -> Trial:
        H, vector = _filled(device, S, Y, m), copy_to(device, v)
        return Trial(lambda: H @ vector)

    def scipy() -> Trial:
        from scipy.optimize import LbfgsInvHessProduct

        H = LbfgsInvHessProduct(S, Y)
        return Trial(lambda: H.matvec(v))

    def blas() -> Trial:
        """The compact form at its leanest: two passes over the stacked pairs, and one matrix."""
        rows, R = np.vstack([S, Y]), np.triu(S @ Y.T)
        inverse = np.linalg.inv(R)
        corner = inverse.T @ (np.diag(np.diag(R)) + Y @ Y.T) @ inverse
        middle = np.block([[corner, -inverse.T], [-inverse, np.zeros_like(R)]])

        def run() -> Any:
            out = (middle @ (rows @ v)) @ rows
            out += v
            return out

        return Trial(run)

    host_rivals = [Rival("scipy", scipy), Rival("blas", blas)] if device == "cpu" else []
    return Contest(
        ours,
        rivals=[*host_rivals, _torch_two_loop(S, Y, v, device, prepared=True)],
        generic=True,
        limit=byte_limit(*_product_passes(m, n), dtype=dtype, device=device),
        exact=lambda: _two_loop(S, Y, v),
    )


@operation(
    Case(Speedup(2.8, over="torch"), m=10, n=Size(100_000)),
    Case(Speedup(2.8, over="torch"), m=10, n=Size(2_000_000)),
    Case(ShareOfLimit(0.9), m=10, n=Size(5_000_000), device="cuda"),
)
def float32_history_product(m: int, n: int, device: str = "cpu") -> Contest:
    """H @ v in float64, for an LBFGS that holds m pairs in float32."""
    S, Y = (rows.astype("float64") for rows in _pairs(m, n, "float32"))
    v = normal(n, "float64", seed=1)

    def ours() -> Trial:
        H, vector = _filled(device, S, Y, m, history_dtype="float32"), copy_to(device, v)
        return Trial(lambda: H @ vector)

    # Two float32 rows have the bytes of one in float64.
    passes = Sweep(n, reads=m + 1), Sweep(n, reads=m + 1, writes=1)
    return Contest(
        ours,
        rivals=[_torch_two_loop(S, Y, v, device, prepared=True)],
        limit=byte_limit(*passes, dtype="float64", device=device),
        exact=lambda: _two_loop(S, Y, v),
    )


@operation(
    Case(m=10, n=Size(1_000)),
    Case(m=10, n=Size(100_000)),
    Case(_at_most_vectors(0, 2_000_000), m=10, n=Size(2_000_000)),
    Case(*_ON_A_CARD, m=10, n=Size(5_000_000), device="cuda"),
)
def lbfgs_update(m: int, n: int, dtype: Dtype = "float64", device: str = "cpu") -> Contest:
    """Storing a pair in an LBFGS that is full."""
    S, Y = _pairs(m + 1, n, dtype)

    def ours() -> Trial:
        H, s, y = _filled(device, S[:m], Y[:m], m), copy_to(device, S[m]), copy_to(device, Y[m])
        return Trial(lambda: _require(H.update(s, y)), result=lambda: H @ copy_to(device, S[0]))

    passes = Sweep(n, reads=2 * m + 2), Sweep(n, reads=2, writes=2)
    return Contest(
        ours,
        generic=True,
        limit=byte_limit(*passes, dtype=dtype, device=device),
        exact=lambda: _two_loop(S[1:], Y[1:], S[0]),
    )


@operation(
    Case(m=10, n=Size(1_000)),
    Case(m=10, n=Size(100_000)),
    Case(m=10, n=Size(2_000_000), long=True),
    Case(*_ON_A_CARD, m=10, n=Size(5_000_000), device="cuda"),
)
def lbfgs_hv(m: int, n: int, dtype: Dtype = "float64", device: str = "cpu") -> Contest:
    """H v from m bare pairs, with everyone's set-up counted."""
    S, Y = _pairs(m, n, dtype)
    v = normal(n, dtype, seed=1)

    def ours() -> Trial:
        arrays = [copy_to(device, array) for array in (S, Y, v)]
        return Trial(lambda: fastopt.lbfgs_hv(*arrays, gamma=1.0))

    def scipy() -> Trial:
        from scipy.optimize import LbfgsInvHessProduct

        return Trial(lambda: LbfgsInvHessProduct(S, Y).matvec(v))

    host_rivals = [Rival("scipy", scipy)] if device == "cpu" else []
    return Contest(
        ours,
        rivals=[*host_rivals, _torch_two_loop(S, Y, v, device, prepared=False)],
        generic=True,
        limit=byte_limit(*_product_passes(m, n), dtype=dtype, device=device),
        exact=lambda: _two_loop(S, Y, v),
    )


def _damped(vector: Floats, target: Floats, probe: Floats, mu: float) -> Floats:
    has, full = vector @ probe, target @ probe
    theta = (1 - mu) * full / (full - has) if has < mu * full else 1.0
    blend: Floats = theta * vector + (1 - theta) * target
    return blend


@operation(
    Case(Speedup(1.1, over="numpy"), n=Size(1_000)),
    Case(n=Size(2_000_000)),
    Case(*_ON_A_CARD, n=Size(100_000_000), device="cuda"),
)
def modified_damping(n: int, dtype: Dtype = "float64", device: str = "cpu") -> Contest:
    """Modified damping of a pair that needs it."""
    s, y = normal((2, n), dtype, seed=0)

    def ours() -> Trial:
        pair = copy_to(device, s), copy_to(device, y)
        return Trial(lambda: fastopt.modified_damping(*pair, mu=0.5)[:2])

    def numpy(s: Floats, y: Floats) -> tuple[Floats, Floats]:
        return s.copy(), _damped(y, s, s, 0.5)

    passes = Sweep(n, reads=2), Sweep(n, reads=2, writes=2)
    return Contest(
        ours,
        rivals=[Rival("numpy", lambda: Trial(lambda: numpy(s, y)))] if device == "cpu" else [],
        generic=True,
        limit=byte_limit(*passes, dtype=dtype, device=device),
        exact=lambda: numpy(s.astype("float64"), y.astype("float64")),
    )


@operation(
    Case(Speedup(1.1, over="numpy"), H="dense", n=Size(100, power=2)),
    Case(H="dense", n=Size(1_000, power=2)),
    Case(H="lbfgs", n=Size(1_000)),
    Case(H="lbfgs", n=Size(1_000_000)),
    Case(*_ON_A_CARD, H="lbfgs", n=Size(5_000_000), device="cuda"),
)
def double_damping(
    H: Literal["dense", "lbfgs"], n: int, dtype: Dtype = "float64", device: str = "cpu"
) -> Contest:
    """Powell's damping and then modified damping, with H dense or of 10 pairs."""
    m = 10
    S, Y = _pairs(m, n, dtype)
    s, y = normal((2, n), dtype, seed=1)

    def ours() -> Trial:
        operator = _filled(device, S, Y, m)
        operator = operator.todense() if H == "dense" else operator
        pair = copy_to(device, s), copy_to(device, y)
        return Trial(lambda: fastopt.double_damping(*pair, operator, mu2=0.5)[:2])

    def both_stages(Hy: Floats) -> tuple[Floats, Floats]:
        new_s = _damped(s, Hy, y, 0.2)
        return new_s, _damped(y, new_s, new_s, 0.5)

    def numpy() -> Trial:
        matrix = _filled(device, S, Y, m).todense()
        return Trial(lambda: both_stages(matrix @ y))

    product = [Sweep(n * n, reads=1)] if H == "dense" else _product_passes(m, n)
    sums, blend = [Sweep(n, reads=3), Sweep(n, reads=2)], Sweep(n, reads=2, writes=1)
    return Contest(
        ours,
        rivals=[Rival("numpy", numpy)] if H == "dense" else [],
        generic=True,
        limit=byte_limit(*product, sums[0], blend, sums[1], blend, dtype=dtype, device=device),
        exact=lambda: both_stages(_two_loop(S, Y, y)),
    )
