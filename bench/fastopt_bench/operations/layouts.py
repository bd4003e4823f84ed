"""Arrays as real programs hand them over: unaligned, transposed, wider, or views of columns."""

from collections.abc import Callable
from typing import Any

import numpy as np

import fastopt
from fastopt_bench.data import normal
from fastopt_bench.operations._optimizers import ArrayAdam, against_numpy_adam
from fastopt_bench.operations.curvature import scipy_bfgs
from fastopt_bench.registry import Case, Contest, Rival, Size, Trial, operation
from fastopt_bench.targets import AtMost, Speedup

_SIDE = Size(2000, tiny=100, power=2)
_LEVEL = Speedup(1, over=["numpy", "torch"])


@operation(Case(Speedup(0.95, over="torch"), n=Size(20_000_000)))
def unaligned_adamw(n: int) -> Contest:
    """`interop.torch.AdamW` beside `fused=True`, on weights at an odd address, as in a file."""
    weights, grad = normal((2, n), "float32", seed=0)

    def stepping(fused: bool) -> Trial:
        import torch

        from fastopt.interop.torch import AdamW

        param = torch.frombuffer(
            bytearray(b"\0" + weights.tobytes()), dtype=torch.float32, offset=1
        )
        param.grad = torch.tensor(grad)
        optimizer = torch.optim.AdamW([param], fused=True) if fused else AdamW([param])
        return Trial(optimizer.step, lambda: param[:10_000])

    return Contest(
        lambda: stepping(fused=False),
        rivals=[Rival("torch", lambda: stepping(fused=True))],
        exact=lambda: (1 - 1e-5) * weights[:10_000] - 1e-3 * np.sign(grad[:10_000]),
        needs=["torch"],
    )


def _columns(values: Any) -> Any:
    return np.hstack([values, values])[:, : len(values)]


_LAYOUTS: dict[str, Callable[[Any, Any], tuple[Any, Any]]] = {
    "transposed_grad": lambda x, grad: (x.copy(), np.asfortranarray(grad)),
    "float64_grad": lambda x, grad: (x.copy(), grad.astype("float64")),
    "column_views": lambda x, grad: (_columns(x), _columns(grad)),
    "every_other": lambda x, grad: (np.repeat(x, 2, axis=1)[:, ::2], grad.copy()),
}


@operation(*(Case(_LEVEL, layout=layout, n=_SIDE) for layout in _LAYOUTS))
def adam_layouts(layout: str, n: int) -> Contest:
    """`Adam` on a float32 n × n matrix, beside NumPy in place and PyTorch's fastest right step."""
    start, slope = normal((2, n, n), "float32", seed=0)

    def on_arrays(make: ArrayAdam) -> Trial:
        x, grad = _LAYOUTS[layout](start, slope)
        step = make([x])
        return Trial(lambda: step([grad]), lambda: x)

    def pytorch() -> Trial:
        import torch

        x, grad = map(torch.from_numpy, _LAYOUTS[layout](start, slope))
        # The fused step ignores strides, so it needs a contiguous parameter and gradient.
        optimizer = torch.optim.Adam([x], fused=x.is_contiguous())

        def run() -> None:
            x.grad = grad.float().contiguous() if x.is_contiguous() else grad
            optimizer.step()

        return Trial(run, lambda: x)

    return against_numpy_adam(
        on_arrays,
        Rival("torch", pytorch, needs=["torch"]),
        exact=lambda: start - 1e-3 * slope / (np.abs(slope) + np.float64(1e-8)),
    )


@operation(Case(Speedup(1, over="numpy"), columns=Size(3000, tiny=3)))
def adam_on_columns(columns: int) -> Contest:
    """`Adam` with each column of a matrix of 500 rows as a parameter of its own."""
    start, grads = normal((2, 500, columns), "float32", seed=0)

    def stepping(make: ArrayAdam) -> Trial:
        step, given = make(list(start.copy().T)), list(grads.T)
        return Trial(lambda: step(given))

    return against_numpy_adam(stepping)


@operation(Case(AtMost("seconds", 0.2), columns=Size(3000, tiny=3)))
def building_on_columns(columns: int) -> Contest:
    """Building that optimizer, which proves that no two columns overlap."""
    params = list(normal((500, columns), "float32", seed=0).T)
    return Contest(lambda: Trial(lambda: fastopt.Adam(params)))


@operation(Case(Speedup(0.95, over="numpy"), n=_SIDE))
def norm_of_columns(n: int) -> Contest:
    """`global_norm` of half the columns of a float32 matrix."""
    view = _columns(normal((n, n), "float32", seed=0))
    return Contest(
        lambda: Trial(lambda: fastopt.global_norm(view)),
        rivals=[Rival("numpy", lambda: Trial(lambda: np.linalg.norm(view)))],
        exact=lambda: np.linalg.norm(view.astype("float64")),
    )


@operation(Case(Speedup(1, over="scipy"), n=Size(1000, power=2)))
def bfgs_on_a_block(n: int) -> Contest:
    """`bfgs_update` on the leading block of a larger matrix. SciPy keeps a matrix of its own."""
    s = normal(n, "float64", seed=0)
    y = s * np.linspace(0.5, 2, n)

    def ours() -> Trial:
        H = np.eye(n + 100)[:n, :n]
        return Trial(lambda: fastopt.bfgs_update(H, s, y))

    def scipy() -> Trial:
        H = scipy_bfgs(n)
        return Trial(lambda: H.update(s, y))

    return Contest(ours, rivals=[Rival("scipy", scipy)])
