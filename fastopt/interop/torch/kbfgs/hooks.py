"""The hooks that measure one pass through a linear layer for K-BFGS."""

import math
from contextlib import ExitStack
from typing import Any

from torch import Tensor, compiler, nn

from fastopt._intake import Call
from fastopt.kbfgs.passes import LayerPass
from fastopt.kbfgs.recurrence import WarmStartPass
from fastopt_kernels.arrays import Array


class LayerHooks:
    """Reduces one layer's tensors inside its hooks, before an in-place operation can alter them.

    Each hook makes a `Call` of its own, since autograd runs some on another thread.

    Args:
        cleanup: Removes the hooks when the pass ends. Between passes the model has none of ours.
    """

    def __init__(self, module: nn.Linear, seen: LayerPass, cleanup: ExitStack) -> None:
        self._seen, self._cleanup = seen, cleanup
        self._weights, self._dtype = seen.layer.weights, seen.work.dtype
        self._called = self._has_deltas = False
        self._rows = 0
        # `torch.compile` would trace the hook, and replace its NumPy calls with its own.
        hook = compiler.disable(self._after_forward)  # type: ignore[no-untyped-call]
        # Ours goes first, as the owner's hooks may change the output.
        cleanup.enter_context(module.register_forward_hook(hook, prepend=True, with_kwargs=True))
        # A graph compiled earlier would not notice the hook. It does notice a `forward` here.
        if "forward" not in vars(module):
            vars(module)["forward"] = module.forward
            cleanup.callback(vars(module).pop, "forward", None)

    def bypassed(self) -> list[Tensor]:
        """The parameters whose gradients did not come through the layer's output, in this pass."""
        if self._has_deltas or (self._called and not self._rows):
            return []
        return [tensor for tensor in self._weights.arrays.values() if tensor.grad is not None]

    def take_gradients(self) -> None:
        """Use the gradients that autograd made, which spares a product as large as the layer's."""
        named = self._weights.arrays
        missing = [name for name, tensor in named.items() if tensor.grad is None]
        if len(missing) == len(named) or not self._has_deltas:
            return
        if missing:
            raise ValueError(f"{missing[0]} has no gradient, though the rest of its layer has one")
        with self._weights.call() as call:
            gradients = [
                call.read(f"{name}.grad", tensor.grad, dtype=self._dtype)
                for name, tensor in named.items()
            ]
            self._seen.add_gradients(call, [grad.reshape(len(grad), -1) for grad in gradients])

    def _after_forward(self, _: nn.Module, args: Any, keywords: Any, output: Tensor) -> Tensor:
        """A call that autograd does not record, as under `no_grad`, is no part of a step."""
        if isinstance(self._seen, WarmStartPass):
            self._take_inputs(args, keywords)
            return output
        if not output.requires_grad or not self._take_inputs(args, keywords):
            return output
        with self._weights.call() as call:
            self._seen.add_pre_activations(self._matrix(call, "output", output, dtype=None))
        if output._base is not None:
            # An in-place operation on a view replaces its history, and its hooks are lost.
            output = output.clone()
        self._cleanup.enter_context(output.register_hook(self._take_deltas))  # type: ignore[no-untyped-call]
        return output

    def _take_inputs(self, args: Any, keywords: Any) -> bool:
        if self._called:
            raise ValueError(
                f"{self._weights.name} is used twice in one pass; K-BFGS needs each layer to "
                "be called once. Pass its parameters as adam_params"
            )
        h = args[0] if args else keywords["input"]
        self._called, self._rows = True, math.prod(h.shape[:-1])
        if not self._seen.NEEDS_INPUTS:  # Any that are not finite show in the output.
            self._seen.rows = self._rows
        elif self._rows:
            with self._weights.call() as call:
                # A layer whose weight is frozen has only the bias's column of ones.
                trained = h.detach().to_dense()[..., : self._seen.layer.inputs]
                self._seen.add_inputs(self._matrix(call, "input", trained, self._dtype))
        return bool(self._rows)

    def _take_deltas(self, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        if self._has_deltas:
            raise ValueError(
                f"{self._weights.name} is differentiated twice in one pass; "
                "run backward once, on the whole loss"
            )
        self._has_deltas = True
        with self._weights.call() as call:
            deltas = self._matrix(call, "output's gradient", gradient, self._dtype)
            self._seen.add_deltas(deltas, scale=self._rows)

    def _matrix(self, call: Call, what: str, tensor: Tensor, dtype: Any) -> Array:
        array = call.read(f"the {what} of {self._weights.name}", tensor, dtype=dtype)
        return array.reshape(self._rows, tensor.shape[-1])
