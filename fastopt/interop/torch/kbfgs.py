"""K-BFGS and K-BFGS(L) for PyTorch models made of linear layers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from fastopt import _checks
from fastopt._intake import is_array
from fastopt._state.fields import SavedFields
from fastopt.interop.torch.kbfgs_hooks import LayerHooks
from fastopt.interop.torch.kbfgs_model import SavedBuffers, trained_layers, trained_weights
from fastopt.kbfgs.engine import Engine
from fastopt.kbfgs.passes import LayerPass
from fastopt.kbfgs.recurrence import FirstPass
from fastopt.kbfgs.settings import Rates, checked_rates
from fastopt.kbfgs.state import UpdateCounts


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
        lr, damping, weight_decay = checked_rates(lr, damping, weight_decay)
        self._model, self._layers = model, trained_layers(model)
        if not self._layers:
            raise ValueError("model has no nn.Linear layer with a trainable parameter")
        weights = [trained_weights(*item) for item in self._layers.items()]
        self._engine = Engine(weights, memory, input_memory, full_batch, dtype)
        tensors = [tensor for layer in weights for tensor in layer.arrays.values()]
        super().__init__(tensors, {"lr": lr, "damping": damping, "weight_decay": weight_decay})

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
        self._refuse_new_parameters()
        with self._engine.lock:
            self._engine.warm_start(partial(self._run_batches, input_batches))

    def step(self, closure: Callable[[], Any], *, generators: Iterable[Any] = ()) -> Any:  # type: ignore[override]
        """Take one step. If it is refused, or a pass raises, weights and state are as they were.

        Args:
            closure: Zeroes the gradients, runs backward on the batch-mean loss, and returns that
                loss. It is called twice, and must use the same batch both times. Running
                statistics and the model's other buffers are changed by the first call alone.
            generators: Random generators of your own that the closure draws from. The second call
                repeats the first one's draws from these and from the global ones, as dropout's.

        Returns:
            What the first call returned. Each `.grad` is left as the second call made it.

        Raises:
            FloatingPointError: The loss, a gradient or the step is infinite or NaN.
        """
        _checks.function("closure", closure)
        self._refuse_new_parameters()
        rates = _rates(self.param_groups[0])
        with self._engine.lock:
            steps, buffers = self._engine.steps, SavedBuffers(self._model)
            try:
                return self._engine.step(partial(self._run_pass, closure), rates, generators)
            finally:
                if self._engine.steps == steps:
                    buffers.restore()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError("KBFGS has one parameter group, which it takes from the model")
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the settings and the state, for `torch.save` or `fastopt.save_state`."""
        with self._engine.lock, self._engine.call() as call:
            curvature = _converted(self._engine.state_dict(), call.result)
        return {**super().state_dict(), "kind": "torch.KBFGS", "curvature": curvature}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a state that was saved with the same shapes, memories, mode and dtype."""
        saved = SavedFields(state_dict, "torch.KBFGS", "state_dict")
        _rates(saved.sections("param_groups", 1)[0])
        with self._engine.lock, self._engine.loading(saved.section("curvature")):
            super().load_state_dict({"state": {}, "param_groups": saved["param_groups"]})

    def __getstate__(self) -> dict[str, Any]:
        ours = ("_model", "_layers", "_engine")
        return {**super().__getstate__(), **{name: getattr(self, name) for name in ours}}

    def _run_batches(self, input_batches: Iterable[Any], passes: Sequence[LayerPass]) -> None:
        for batch in input_batches:
            with ExitStack() as cleanup, torch.no_grad():
                self._hook(passes, cleanup)
                self._model(*(batch if isinstance(batch, (tuple, list)) else [batch]))

    def _run_pass(self, closure: Callable[[], Any], passes: Sequence[LayerPass]) -> Any:
        self.zero_grad()  # A stale gradient would pass for one that this batch made.
        with ExitStack() as cleanup, torch.enable_grad():
            if not isinstance(passes[0], FirstPass):  # Running statistics count the batch once.
                cleanup.callback(SavedBuffers(self._model).restore)
            hooks = self._hook(passes, cleanup)
            loss = closure()
        for layer_hooks in hooks:
            layer_hooks.take_gradients()
        return loss

    def _hook(self, passes: Sequence[LayerPass], cleanup: ExitStack) -> list[LayerHooks]:
        # An autocast around the whole step would hand this pass's casts of the weights to the next.
        cleanup.callback(torch.clear_autocast_cache)
        return [
            LayerHooks(module, seen, cleanup)
            for module, seen in zip(self._layers.values(), passes, strict=True)
            if any(tensor.requires_grad for tensor in seen.layer.weights.arrays.values())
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
    return checked_rates(group["lr"], group["damping"], group["weight_decay"])


def _converted(tree: Any, convert: Callable[[Any], Any]) -> Any:
    """A tree of dicts and lists, with each array converted."""
    if isinstance(tree, dict):
        return {key: _converted(value, convert) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_converted(value, convert) for value in tree]
    return convert(tree) if is_array(tree) else tree
