"""AdamW with arrays stored in 16 bits."""

from typing import Any

import numpy as np

import fastopt
from fastopt_bench.limits import byte_limit
from fastopt_bench.operations._optimizers import Weights
from fastopt_bench.operations._rules import LARGE, LEVEL_WITH_TORCH, LR, MEDIUM, NO_TEMPORARY
from fastopt_bench.registry import Case, Contest, Rival, Sweep, Trial, operation
from fastopt_bench.targets import Speedup


@operation(
    Case(Speedup(1.6, over="torch"), n=MEDIUM, dtype="bfloat16"),
    Case(Speedup(1.4, over="torch"), NO_TEMPORARY, n=LARGE, dtype="bfloat16"),
    Case(Speedup(1.2, over="torch"), NO_TEMPORARY, n=LARGE, dtype="float32"),
    Case(LEVEL_WITH_TORCH, n=LARGE, dtype="bfloat16", device="cuda"),
)
def adamw_bfloat16_moments(n: int, dtype: str, device: str = "cpu") -> Contest:
    """`AdamW` with bfloat16 moments, beside PyTorch's fused step with every array in `dtype`."""
    weights = Weights([n], device)

    def ours() -> Trial:
        import ml_dtypes

        stored = np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
        arrays = [array.astype(stored) for array in weights.params + weights.grads]
        as_bits = weights.copies([array.view(f"u{stored.itemsize}") for array in arrays])
        x, grad = (array.view(stored) for array in as_bits)
        optimizer = fastopt.AdamW(x, lr=LR, moment_dtype="bfloat16")
        return Trial(lambda: optimizer.step(grad))

    def pytorch() -> Trial:
        import torch

        tensors: list[Any] = weights.tensors(weights.params + weights.grads)
        x, grad = (tensor.to(getattr(torch, dtype)) for tensor in tensors)
        x.grad = grad
        return Trial(torch.optim.AdamW([x], lr=LR, fused=True).step)

    # The limit's loop moves float32, so it is given as many bytes in that.
    sweep = Sweep(n // 2, reads=1, updates=3) if "16" in dtype else Sweep(n, reads=1, updates=2)
    return Contest(
        ours,
        rivals=[Rival("torch", pytorch, needs=["torch"])],
        generic=weights.suit_generic,
        limit=byte_limit(sweep, dtype="float32", device=device),
        needs=["ml_dtypes"],
    )
