"""Parameters and gradients, and each library's optimizer set up to step them."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import fastopt
from fastopt_bench.data import copy_to, normal, to_numpy
from fastopt_bench.limits import byte_limit
from fastopt_bench.registry import Contest, Limit, Rival, Sweep, Trial

_SAMPLED = 10_000
_GENERIC_UP_TO = 10_000_000  # On the host, its temporaries would take most of the run's time.

Stored = Literal["float32", "float64", "bfloat16", "float16"]
_WIDTHS = {"float32": 4, "float64": 8, "bfloat16": 2, "float16": 2}

ArrayAdam = Callable[[list[Any]], Callable[[list[Any]], object]]
"""Takes the parameters, and returns a step that takes their gradients."""


@functools.lru_cache(maxsize=2)
def _random(n: int, seed: int) -> NDArray[Any]:
    """Shared by successive cases of one size, and so never written."""
    return normal(n, "float32", seed=seed)


class Weights:
    """Random parameters of these sizes, and a gradient for each.

    A trial's result is a sample of the parameters after its first step, and then one of the moment
    that it names. Adam's first step is ±lr whatever the gradient's scale, so only the moment would
    show that clipping had been left out.

    Attributes:
        moment_dtype: Of fastopt's moments: by default, what its classes choose.
    """

    def __init__(
        self, sizes: Sequence[int], dtype: Stored, device: str, moment_dtype: Stored | None = None
    ) -> None:
        self._sizes, self.dtype, self.device = sizes, dtype, device
        self.moment_dtype = moment_dtype or ("float32" if dtype == "float16" else dtype)
        self.size = sum(sizes)

    def contest(self, ours: Callable[[], Trial], **fields: Any) -> Contest:
        """It may be skipped for want of ml_dtypes, so no array is made until it is asked for."""
        generic = self.device != "cpu" or self.size <= _GENERIC_UP_TO
        needs = ["ml_dtypes"] if "bfloat16" in (self.dtype, self.moment_dtype) else []
        return Contest(ours, generic=generic, needs=needs, **fields)

    @functools.cached_property
    def params(self) -> list[NDArray[Any]]:
        return self._arrays(first_seed=0)

    @functools.cached_property
    def grads(self) -> list[NDArray[Any]]:
        return self._arrays(first_seed=1)

    def _arrays(self, first_seed: int) -> list[NDArray[Any]]:
        arrays = (_random(n, first_seed + 2 * i) for i, n in enumerate(self._sizes))
        return [array.astype(_numpy_dtype(self.dtype), copy=False) for array in arrays]

    def copies(self, arrays: Sequence[NDArray[Any]]) -> list[Any]:
        return [copy_to(self.device, array) for array in arrays]

    def moment(self, start: float = 0.0) -> Any:
        """One for the first parameter."""
        return self.copies([np.full(self._sizes[0], start, _numpy_dtype(self.moment_dtype))])[0]

    def sample(self, arrays: Sequence[Any]) -> NDArray[np.float64]:
        """Evenly spaced elements. A float64 step over them all would take longer than the case."""
        stride = self.size // _SAMPLED + 1
        return np.concatenate([to_numpy(array[::stride]) for array in arrays], dtype=np.float64)

    def grad_norm(self) -> float:
        squares = (np.einsum("i,i", grad, grad, dtype=np.float64) for grad in self.grads)
        return float(np.sqrt(sum(squares)))

    def limit(self, *, moments: int, params: bool = True, reads_first: int = 0) -> Limit:
        """A pass that reads the gradient and updates the rest, perhaps after one that reads.

        Where the widths differ, a wide array counts as two narrow ones.
        """
        unit = min(_WIDTHS[self.dtype], _WIDTHS[self.moment_dtype])
        own, moment = _WIDTHS[self.dtype] // unit, _WIDTHS[self.moment_dtype] // unit
        first = [Sweep(self.size, reads=reads_first * own)] if reads_first else []
        step = Sweep(self.size, reads=own, updates=params * own + moments * moment)
        return byte_limit(*first, step, dtype=f"u{unit}", device=self.device)

    def reading_limit(self) -> Limit:
        """A pass that only reads the gradient."""
        unit = f"u{_WIDTHS[self.dtype]}"
        return byte_limit(Sweep(self.size, reads=1), dtype=unit, device=self.device)

    def tensors(self, arrays: Sequence[NDArray[Any]]) -> list[Any]:
        import torch

        # PyTorch does not know NumPy's bfloat16, so it is given the bits.
        bits = (torch.tensor(a.view(f"i{a.itemsize}"), device=self.device) for a in arrays)
        return [tensor.view(getattr(torch, self.dtype)) for tensor in bits]

    def torch_parameters(self) -> list[Any]:
        """Copies of the parameters that carry copies of their gradients."""
        params = self.tensors(self.params)
        for param, grad in zip(params, self.tensors(self.grads), strict=True):
            param.requires_grad_().grad = grad
        return params


def _numpy_dtype(name: Stored) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def fastopt_trial(weights: Weights, make: Callable[[Any], Any], moment: str | None) -> Trial:
    """One of our optimizer classes, which `make` builds from the parameters."""
    params, grads = weights.copies(weights.params), weights.copies(weights.grads)
    optimizer = make(params)

    def result() -> list[NDArray[np.float64]]:
        if moment is None:
            return [weights.sample(params)]
        states = optimizer.state_dict()["params"].values()
        return [weights.sample(params), weights.sample([state[moment] for state in states])]

    return Trial(lambda: optimizer.step(grads), result)


def torch_rival(
    weights: Weights,
    make: Callable[[Any, list[Any]], Any],
    moment: str,
    *,
    name: str = "torch",
    clip_to: float | None = None,
) -> Rival:
    """A `torch.optim.Optimizer`, which `make` builds from `torch.optim` and the parameters."""

    def prepare() -> Trial:
        import torch

        params = weights.torch_parameters()
        optimizer = make(torch.optim, params)

        def clip_and_step() -> None:
            # This rewrites the gradients whatever their norm, so every call does the same work.
            torch.nn.utils.clip_grad_norm_(params, clip_to or 0)
            optimizer.step()

        def result() -> list[NDArray[np.float64]]:
            moments = [optimizer.state[param][moment] for param in params]
            return [weights.sample(params), weights.sample(moments)]

        return Trial(optimizer.step if clip_to is None else clip_and_step, result)

    return Rival(name, prepare, needs=["torch"])


def optax_rivals(weights: Weights, make: Callable[[Any], Any], moment: str) -> list[Rival]:
    """On the host, the transformation that `make` builds from the module `optax`."""

    def build(optax: Any) -> Trial:
        import jax

        transformation = make(optax)

        def step(carried: Any, grads: Any) -> Any:
            params, state = carried
            updates, state = transformation.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        def result(carried: Any) -> list[NDArray[np.float64]]:
            params, state = carried
            return [
                weights.sample([np.asarray(array) for array in arrays])
                for arrays in (params, optax.tree_utils.tree_get(state, moment))
            ]

        params = jax_copies(weights.params)
        state = jax.jit(transformation.init)(params)  # Or each shape is compiled on its own.
        return jitted(step, (params, state), weights.grads, result)

    return with_optax(weights, build)


def with_optax(weights: Weights, build: Callable[[Any], Trial]) -> list[Rival]:
    """The rival that `build` makes from the module `optax`.

    There is none on a card, nor in float64, which JAX would narrow, nor in float16, for which
    optax refuses the usual eps.
    """

    def prepare() -> Trial:
        import optax

        return build(optax)

    takes_part = weights.device == "cpu" and weights.dtype in ("float32", "bfloat16")
    return [Rival("optax", prepare, needs=["jax", "optax"])] if takes_part else []


def jax_copies(arrays: Sequence[NDArray[Any]]) -> list[Any]:
    import jax

    return list(jax.device_put(list(arrays), jax.devices("cpu")[0], may_alias=False))


def jitted(
    step: Callable[[Any, Any], Any],
    carried: Any,
    grads: Sequence[NDArray[Any]],
    result: Callable[[Any], Any],
) -> Trial:
    """Repeat `carried = step(carried, grads)`, with the buffers donated so that XLA reuses them."""
    import jax

    compiled, placed = jax.jit(step, donate_argnums=0), jax_copies(grads)
    # Results come back committed to a device. Inputs that were not would compile a second time.
    carried = jax.device_put(carried, jax.devices("cpu")[0])

    def run() -> None:
        nonlocal carried
        carried = jax.block_until_ready(compiled(carried, placed))

    return Trial(run, lambda: result(carried))


def against_numpy_adam(
    trial: Callable[[ArrayAdam], Trial], *others: Rival, **fields: Any
) -> Contest:
    """A contest in which `trial` is given our `Adam`, and then its rival in plain NumPy."""
    return Contest(
        lambda: trial(lambda params: fastopt.Adam(params).step),
        rivals=[Rival("numpy", lambda: trial(_in_place_adam)), *others],
        **fields,
    )


def _in_place_adam(params: list[Any]) -> Callable[[list[Any]], None]:
    """Adam with its usual settings as a careful user writes it in NumPy, with no temporaries."""
    lr, beta1, beta2, eps = 1e-3, 0.9, 0.999, 1e-8
    states = [[np.zeros_like(param) for _ in range(3)] for param in params]
    steps = itertools.count(1)

    def step(grads: list[Any]) -> None:
        t = next(steps)
        root = math.sqrt(1 - beta2**t)
        for x, g, (m, v, scratch) in zip(params, grads, states, strict=True):
            m *= beta1
            m += np.multiply(g, 1 - beta1, out=scratch)
            v *= beta2
            np.square(g, out=scratch)
            v += np.multiply(scratch, 1 - beta2, out=scratch)
            np.sqrt(v, out=scratch)
            scratch += eps * root
            np.divide(m, scratch, out=scratch)
            x -= np.multiply(scratch, lr * root / (1 - beta1**t), out=scratch)

    return step
