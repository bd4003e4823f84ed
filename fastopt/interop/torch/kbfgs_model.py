"""The linear layers of a PyTorch model, and the hooks that show K-BFGS one pass through them."""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import Any

from torch import Tensor, compiler, nn

from fastopt._intake import Call
from fastopt.kbfgs.engine import Parameters
from fastopt.kbfgs.observation import Observation
from fastopt_kernels.arrays import Array


def trained_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """The linear layers that have something to train, by name. Refuse what K-BFGS cannot train."""
    layers, owners, others = {}, dict[Tensor, str](), []
    for layer_name, module in model.named_modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise ValueError(
                "K-BFGS cannot train a DistributedDataParallel model: each process would learn "
                "its own curvature, and the replicas would drift apart"
            )
        is_plain = isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward
        for role, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if not parameter.requires_grad:
                continue
            name = _parameter_name(layer_name, role)
            if owners.setdefault(parameter, name) != name:
                raise ValueError(f"{name} is tied to {owners[parameter]}; K-BFGS cannot share it")
            if isinstance(module, nn.Linear) and is_plain and role in ("weight", "bias"):
                layers[layer_name] = module
            else:
                others.append(f"{name} ({type(module).__name__})")
    if others:
        raise ValueError(
            "K-BFGS trains only the weights and biases of plain nn.Linear layers, but these are "
            f"trainable too: {', '.join(others)}. Freeze them with requires_grad_(False)"
        )
    return layers


def trained_parameters(name: str, layer: nn.Linear) -> Parameters:
    weight, bias = (
        tensor if tensor is not None and tensor.requires_grad else None
        for tensor in (layer.weight, layer.bias)
    )
    weight_name, bias_name = _parameter_name(name, "weight"), _parameter_name(name, "bias")
    label = f"layer {name!r}" if name else "the layer"
    return Parameters(label, weight_name, weight, bias_name, bias)


class LayerWatch:
    """Reduces one layer's tensors inside its hooks, before an in-place operation can alter them.

    Args:
        hooks: Removes the hooks when the pass ends. Between passes the model has none of ours.
        backward: False for a warm start, which needs only the inputs.
    """

    def __init__(
        self,
        layer: nn.Linear,
        parameters: Parameters,
        seen: Observation,
        hooks: ExitStack,
        *,
        backward: bool,
    ) -> None:
        self._parameters, self._seen, self._hooks = parameters, seen, hooks
        self._called = self._has_deltas = False
        self._rows = 0
        # `torch.compile` would trace the hook, and replace its NumPy calls with its own.
        hook = compiler.disable(self._in_step if backward else self._in_warm_start)  # type: ignore[no-untyped-call]
        # Ours goes first, as the owner's hooks may change the output.
        hooks.enter_context(layer.register_forward_hook(hook, prepend=True, with_kwargs=True))

    def take_gradients(self) -> None:
        """Use the gradients that autograd made, which spares a product as large as the layer's."""
        named = self._parameters.named()
        missing = [name for name, tensor in named.items() if tensor.grad is None]
        if len(missing) == len(named) or (self._called and not self._rows):
            return
        if missing:
            raise ValueError(f"{missing[0]} has no gradient, though the rest of its layer has one")
        if not self._has_deltas:
            raise ValueError(
                f"{self._parameters.name} has a gradient that did not come through its output; "
                "call the layer itself instead of using its weight or its forward method"
            )
        with self._call() as call:
            gradients = [
                call.read(f"{name}.grad", tensor.grad, dtype=self._seen.work.dtype)
                for name, tensor in named.items()
            ]
            self._seen.see_gradients([grad.reshape(len(grad), -1) for grad in gradients])

    def _in_warm_start(self, _: nn.Module, args: Any, keywords: Any, output: Tensor) -> None:
        self._take_inputs(args, keywords)

    def _in_step(self, _: nn.Module, args: Any, keywords: Any, output: Tensor) -> Tensor:
        """A call that autograd does not record, as under `no_grad`, is no part of the pass."""
        if not output.requires_grad or not self._take_inputs(args, keywords):
            return output
        with self._call() as call:
            self._seen.see_pre_activations(self._matrix(call, "output", output, dtype=None))
        if output._base is not None:
            # An in-place operation on a view replaces its history, and its hooks are lost.
            output = output.clone()
        self._hooks.enter_context(output.register_hook(self._take_deltas))  # type: ignore[no-untyped-call]
        return output

    def _take_inputs(self, args: Any, keywords: Any) -> bool:
        if self._called:
            raise ValueError(
                f"{self._parameters.name} is used twice in one pass; K-BFGS needs each layer to "
                "be called once"
            )
        h = args[0] if args else keywords["input"]
        self._called, self._rows = True, math.prod(h.shape[:-1])
        if self._rows:
            with self._call() as call:
                # A layer whose weight is frozen has only the bias's column of ones.
                trained = h.detach().to_dense()[..., : self._seen.layer.shape.inputs]
                self._seen.see_inputs(self._matrix(call, "input", trained, self._seen.work.dtype))
        return bool(self._rows)

    def _take_deltas(self, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        if self._has_deltas:
            raise ValueError(
                f"{self._parameters.name} is differentiated twice in one pass; "
                "run backward once, on the whole loss"
            )
        self._has_deltas = True
        with self._call() as call:
            deltas = self._matrix(call, "output's gradient", gradient, self._seen.work.dtype)
            self._seen.see_deltas(deltas, scale=self._rows)

    def _call(self) -> Call:
        # Each hook enters the device and stream anew: autograd runs some on a thread of its own.
        return Call(**self._parameters.named())

    def _matrix(self, call: Call, what: str, tensor: Tensor, dtype: Any) -> Array:
        array = call.read(f"the {what} of {self._parameters.name}", tensor, dtype=dtype)
        return array.reshape(self._rows, tensor.shape[-1])


def _parameter_name(layer: str, role: str) -> str:
    return f"{layer}.{role}" if layer else role
