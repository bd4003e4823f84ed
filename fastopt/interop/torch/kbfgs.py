"""K-BFGS and K-BFGS(L) for PyTorch models made of linear layers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from fastopt import _checks
from fastopt._intake import Call, is_array
from fastopt._state.fields import SavedFields
from fastopt.interop.torch.kbfgs_model import LayerWatch, trained_layers, trained_parameters
from fastopt.kbfgs.engine import Engine
from fastopt.kbfgs.layer import UpdateCounts
from fastopt.kbfgs.observation import Observation
from fastopt.kbfgs.workspace import Rates, checked_rates


class KBFGS(torch.optim.Optimizer):
    """`fastopt.KBFGS` for a model, with hooks that gather what it needs from every `nn.Linear`.

    The hooks exist only while a pass runs, so the model may be evaluated, copied or saved between
    steps. A layer that gets no gradient sits that step out. `lr`, `damping` and `weight_decay` are
    in the one parameter group, where a scheduler may change them.

    Args:
        model: Its trainable parameters must all be weights or biases of `nn.Linear` layers, and
            each layer may be called once in a pass. Frozen parameters may be of any kind.
        lr: The learning rate. See `fastopt.KBFGS` for this, the other keywords and the recurrence.

    Example:
        >>> import torch
        >>> from fastopt.interop.torch import KBFGS
        >>> x = torch.linspace(-1, 1, 40).reshape(40, 1)
        >>> model = torch.nn.Linear(1, 1)
        >>> optimizer = KBFGS(model, lr=0.3)
        >>> def closure():
        ...     optimizer.zero_grad()
        ...     loss = (model(x) - (2 * x + 1)).square().mean() / 2
        ...     loss.backward()
        ...     return loss
        >>> for _ in range(200):
        ...     loss = optimizer.step(closure)
        >>> round(model.weight.item(), 2), round(model.bias.item(), 2)
        (2.0, 1.0)
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        lr: float,
        damping: float = 0.3,
        weight_decay: float = 1e-5,
        memory: int | None = None,
        input_memory: int | None = None,
        full_batch: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"model must be an nn.Module, not its parameters; got {type(model).__name__}"
            )
        rates = checked_rates(lr, damping, weight_decay)
        self._model, self._layers = model, trained_layers(model)
        if not self._layers:
            raise ValueError("model has no nn.Linear layer with a trainable parameter")
        self._parameters = [trained_parameters(*item) for item in self._layers.items()]
        self._engine = Engine(
            self._parameters,
            memory=memory,
            input_memory=input_memory,
            full_batch=full_batch,
            dtype=dtype,
        )
        tensors = [tensor for layer in self._parameters for tensor in layer.named().values()]
        super().__init__(tensors, rates._asdict())

    @property
    def counts(self) -> dict[str, UpdateCounts]:
        """By layer name, its steps and how many of their updates were skipped or damped."""
        layers = zip(self._layers, self._engine.layers, strict=True)
        return {name: layer.state.counts for name, layer in layers}

    def warm_start(self, input_batches: Iterable[Any]) -> None:
        """Start each layer's A from a forward pass through the data, instead of the first batch.

        Args:
            input_batches: Any iterable, read once. Each item is the model's input, or a tuple or
                list of its positional arguments. Leave the targets out.
        """

        def watch(call: Call, observations: Sequence[Observation]) -> None:
            for batch in input_batches:
                with ExitStack() as hooks, torch.no_grad():
                    self._hook(observations, hooks, backward=False)
                    self._model(*(batch if isinstance(batch, (tuple, list)) else [batch]))

        self._refuse_new_parameters()
        self._engine.warm_start(self._parameters, _rates(self.param_groups[0]), watch)

    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """Take one step. If it is refused, or a pass raises, weights and state are as they were.

        Args:
            closure: Zeroes the gradients, runs backward on the batch-mean loss, and returns that
                loss. It is called twice, and must use the same batch both times.

        Returns:
            What the first call returned. Each `.grad` is left as the second call made it.

        Raises:
            FloatingPointError: The loss, a gradient or the step is infinite or NaN.
        """
        _checks.function("closure", closure)

        def watch(call: Call, observations: Sequence[Observation]) -> Any:
            self.zero_grad()  # A stale gradient would pass for one that this batch made.
            with ExitStack() as hooks, torch.enable_grad():
                watches = self._hook(observations, hooks, backward=True)
                loss = closure()
            for layer_watch in watches:
                layer_watch.take_gradients()
            return loss

        self._refuse_new_parameters()
        return self._engine.step(self._parameters, _rates(self.param_groups[0]), watch)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError("KBFGS has one parameter group, which it takes from the model")
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the settings and the state, for `torch.save` or `fastopt.save_state`."""
        with Call(**self._parameters[0].named()) as call:
            curvature = _converted(self._engine.state_dict(self._parameters), call.result)
        return {**super().state_dict(), "kind": "torch.KBFGS", "curvature": curvature}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a state that was saved with the same shapes, memories, mode and dtype."""
        saved = SavedFields(state_dict, "torch.KBFGS", "state_dict")
        _rates(saved.sections("param_groups", 1)[0])
        loaded = self._engine.read_state(self._parameters, saved.section("curvature"))
        super().load_state_dict({"state": {}, "param_groups": saved["param_groups"]})
        self._engine.adopt(*loaded)

    def __getstate__(self) -> dict[str, Any]:
        ours = ("_model", "_layers", "_parameters", "_engine")
        return {**super().__getstate__(), **{name: getattr(self, name) for name in ours}}

    def _hook(
        self, observations: Sequence[Observation], hooks: ExitStack, *, backward: bool
    ) -> list[LayerWatch]:
        # An autocast around the whole step would hand this pass's casts of the weights to the next.
        hooks.callback(torch.clear_autocast_cache)
        layers = zip(self._layers.values(), self._parameters, observations, strict=True)
        return [
            LayerWatch(layer, parameters, seen, hooks, backward=backward)
            for layer, parameters, seen in layers
            if any(tensor.requires_grad for tensor in parameters.named().values())
        ]

    def _refuse_new_parameters(self) -> None:
        """One that was unfrozen, added or replaced would otherwise go untrained without a word."""
        known = set(self.param_groups[0]["params"])
        for name, parameter in self._model.named_parameters():
            if parameter.requires_grad and parameter not in known:
                raise ValueError(
                    f"{name} was not a trainable parameter when this optimizer was made; "
                    "make a new optimizer"
                )


def _rates(group: Mapping[str, Any] | SavedFields) -> Rates:
    return checked_rates(*(group[name] for name in Rates._fields))


def _converted(tree: Any, convert: Callable[[Any], Any]) -> Any:
    """A tree of dicts and lists, with each array converted."""
    if isinstance(tree, dict):
        return {key: _converted(value, convert) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_converted(value, convert) for value in tree]
    return convert(tree) if is_array(tree) else tree
