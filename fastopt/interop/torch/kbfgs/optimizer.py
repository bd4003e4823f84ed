"""K-BFGS and K-BFGS(L) for the linear layers of a PyTorch model, with Adam for the rest."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from fastopt import _checks
from fastopt._atomic import uninterrupted
from fastopt._state.fields import SavedFields
from fastopt.first_order.adam import AdamRule, plain_adam
from fastopt.first_order.guard import Guard
from fastopt.first_order.storage import Slot
from fastopt.interop.torch.fused import FusedOptimizer
from fastopt.interop.torch.grad_mode import restoring_grad_mode
from fastopt.interop.torch.groups import Group, State, States, as_number, current_lr, labels_of
from fastopt.interop.torch.kbfgs.hooks import LayerHooks
from fastopt.interop.torch.kbfgs.model import SavedBuffers, trained_layers, trained_weights
from fastopt.interop.torch.rule_optimizer import RuleOptimizer
from fastopt.interop.torch.saved import checked_copy, exported
from fastopt.interop.torch.step_counts import new_count
from fastopt.kbfgs.engine import Engine
from fastopt.kbfgs.passes import LayerPass
from fastopt.kbfgs.settings import Rates, checked_rates
from fastopt.kbfgs.state import LayerState, UpdateCounts
from fastopt.kbfgs.step import KBFGSStep, WarmStart

_ADAM = plain_adam((0.9, 0.999), 1e-8, "corrected", maximize=False)


class KBFGS(RuleOptimizer):
    """`fastopt.KBFGS` for a model's `nn.Linear` layers, and Adam for its other parameters.

    Hooks gather what K-BFGS needs. They exist only while a pass runs, so the model may be
    evaluated, copied or saved between steps. A layer that gets no gradient sits that step out.

    The first parameter group has the linear layers, with `lr`, `damping` and `weight_decay`. Any
    other parameters make a second, with Adam's settings. A scheduler may change both.

    Args:
        model: Adam takes its convolutions, norms, embeddings and attention, and any linear layer
            that is tied to another, is reparametrized, has a `forward` of its own, or whose weight
            is used without calling it.
        lr: The learning rate. See `fastopt.KBFGS` for this, the other keywords and the recurrence.
        adam_lr: Adam's learning rate.
        adam_params: More parameters for Adam: those of a linear layer that is called twice in a
            pass, and any outside the model.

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

    _rule_type = AdamRule
    _PICKLED = ("_guard", "_model", "_layers", "_engine")
    _FIRST_GROUP = 1
    _STATE_FROM_THE_START = True
    _step_supports_amp_scaling = False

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
        adam_lr: float = 1e-3,
        adam_params: Iterable[torch.Tensor] = (),
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"model must be an nn.Module, not its parameters; got {type(model).__name__}"
            )
        rates = checked_rates(*map(as_number, Rates._fields, (lr, damping, weight_decay)))._asdict()
        adam_lr = _checks.number("adam_lr", as_number("adam_lr", adam_lr), at_least=0)
        chosen = dict.fromkeys(_parameters("adam_params", adam_params))
        self._model, self._layers = model, trained_layers(model, chosen)
        if not self._layers:
            raise ValueError("model has no nn.Linear layer that K-BFGS can train; use Adam")
        weights = [trained_weights(*item) for item in self._layers.items()]
        self._engine = Engine(weights, memory, input_memory, full_batch, dtype)
        linear = dict.fromkeys(tensor for layer in weights for tensor in layer.arrays.values())
        trainable = dict.fromkeys(p for p in model.parameters() if p.requires_grad) | chosen
        groups = [{"params": list(linear), **rates, **self._engine.settings.saved()}]
        if others := [parameter for parameter in trainable if parameter not in linear]:
            groups.append({"params": others, "lr": adam_lr, **_ADAM.as_dict()})
        else:  # Only a pass can show that Adam has a layer to step, too late for a new group.
            groups[0]["adam_lr"] = adam_lr
        self._guard = Guard({"max_grad_norm": None, "skip_nonfinite": True})
        FusedOptimizer.__init__(self, groups, {})
        self.defaults = rates  # Only now, or Adam's group would be given them.
        self._publish_layers()

    @property
    def counts(self) -> dict[str, UpdateCounts]:
        """By layer name, its steps and how many of their updates were skipped or damped."""
        layers = zip(self._layers, self._engine.layers, strict=True)
        return {name: layer.state.counts for name, layer in layers}

    @restoring_grad_mode
    def warm_start(self, input_batches: Iterable[Any]) -> None:
        """Start each layer's A from a forward pass through the data, instead of the first batch.

        Args:
            input_batches: Any iterable, read once. Each item is the model's input, or a tuple or
                list of its positional arguments. Leave the targets out.
        """
        self._refuse_new_parameters()
        with self._lock:
            self._follow_layers()
            with self._engine.call() as call, WarmStart(self._engine, call) as warm_start:
                passes = warm_start.passes()
                for batch in input_batches:
                    with ExitStack() as cleanup, torch.no_grad():
                        self._hook(passes, cleanup)
                        self._model(*(batch if isinstance(batch, (tuple, list)) else [batch]))
                warm_start.finish()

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
        self._engine.require_settings(SavedFields(self.param_groups[0], name="param_groups[0]"))
        with self._lock:
            self._follow_layers()
            with (
                self._engine.call() as call,
                KBFGSStep(self._engine, call, rates, generators) as step,
            ):
                buffers = SavedBuffers(self._model)
                try:
                    return self._take(step, closure)
                finally:
                    if not step.is_finished:
                        buffers.restore()

    def add_param_group(self, param_group: Group) -> None:
        if self.defaults:
            raise ValueError("KBFGS takes its parameter groups from the model and adam_params")
        if self.param_groups:
            super().add_param_group(param_group)
        else:
            torch.optim.Optimizer.add_param_group(self, param_group)

    def _stepped_groups(self) -> list[Group]:
        """Adam's settings for the linear layers too, since a pass may bypass one."""
        linear, *others = self.param_groups
        adam = others[0] if others else {"lr": linear["adam_lr"], **_ADAM.as_dict()}
        return [adam | {"params": linear["params"]}, *others]

    def _new_entries(
        self, label: str, param: torch.Tensor, group: Group, slots: Sequence[Slot]
    ) -> State:
        """Once a layer's parameter has Adam's moments, its "step" counts Adam's steps."""
        new = super()._new_entries(label, param, group, slots)
        return new if _has_moments(self.state.get(param, {})) else new | {"step": new_count(label)}

    def _take(self, step: KBFGSStep, closure: Callable[[], Any]) -> Any:
        loss, bypassed = self._run_pass(closure, step.first_pass())
        for_adam = [*bypassed, *(p for group in self.param_groups[1:] for p in group["params"])]
        gradients = {param: param.grad for param in for_adam if param.grad is not None}
        step.descend(loss)
        if step.moving:
            buffers = SavedBuffers(self._model)
            step.check(self._run_pass(closure, step.second_pass())[0])
            buffers.restore()  # Running statistics count the batch once.
        elif bypassed:
            raise ValueError(
                "no linear layer's gradient came through its output, which leaves K-BFGS "
                "nothing to step; call the layers themselves, not their weights or forward"
            )
        elif not gradients:
            raise ValueError("no layer got a gradient; each pass must run backward")
        with uninterrupted():
            if gradients:  # Adam comes after all that can fail, so it never has to be undone.
                self._step_adam(gradients)
            step.finish()
            self._publish_layers()
        return loss

    def _run_pass(
        self, closure: Callable[[], Any], passes: Sequence[LayerPass]
    ) -> tuple[Any, list[torch.Tensor]]:
        """The loss, and the linear layers' parameters that were used without a call of theirs."""
        self.zero_grad()  # A stale gradient would pass for one that this batch made.
        with ExitStack() as cleanup, torch.enable_grad():
            hooks = self._hook(passes, cleanup)
            loss = closure()
        for layer_hooks in hooks:
            layer_hooks.take_gradients()
        return loss, [param for layer_hooks in hooks for param in layer_hooks.bypassed()]

    def _step_adam(self, gradients: Mapping[torch.Tensor, torch.Tensor]) -> None:
        self._step_members(gradients.get)
        if not (self.last_step and self.last_step.applied):
            raise _checks.NonFiniteError(
                "a gradient of Adam's parameters is infinite or NaN in the first pass; "
                "the weights and the optimizer's state are unchanged"
            )

    def _first_params(self) -> list[torch.Tensor]:
        """Each layer's first trained parameter, whose state holds the layer's curvature."""
        return [next(iter(layer.weights.arrays.values())) for layer in self._engine.layers]

    def _publish_layers(self) -> None:
        with uninterrupted():
            for layer, first in zip(self._engine.layers, self._first_params(), strict=True):
                self.state[first]["curvature"] = layer.state
                for name, param in layer.weights.arrays.items():
                    if "step" not in self.state[param]:
                        self.state[param]["step"] = new_count(name)
                    if not _has_moments(self.state[param]):
                        self.state[param]["step"].fill_(layer.state.counts.steps)

    def _follow_layers(self) -> None:
        """Take the curvature from `state`, where it may have been loaded or cleared."""
        self._engine.adopt([self.state[first].get("curvature") for first in self._first_params()])
        self._publish_layers()

    def _finish_saved(self, saved: dict[str, Any]) -> None:
        super()._finish_saved(saved)
        with self._engine.call() as call:
            for index, state in saved["state"].items():
                if isinstance(state.get("curvature"), LayerState):
                    arrays = state["curvature"].state_dict(fixed_shapes=True)
                    saved["state"][index] = state | {"curvature": exported(arrays, call)}

    def _loaded_groups(self, saved: SavedFields) -> list[Group]:
        groups = super()._loaded_groups(saved)
        if _is_first_release(saved):
            groups[0] |= {key: saved["curvature"][key] for key in self._engine.settings.saved()}
        first = SavedFields(groups[0], name="state_dict['param_groups'][0]")
        _rates(first)
        if len(groups) == 1:
            adam_lr = groups[0].setdefault("adam_lr", self.param_groups[0]["adam_lr"])
            _checks.number("adam_lr", as_number("adam_lr", adam_lr))
        self._engine.require_settings(first)
        return groups

    def _loaded_states(self, saved: SavedFields, groups: list[Group]) -> States:
        states, firsts = super()._loaded_states(saved, groups), self._first_params()
        keys = dict(zip(self.param_groups[0]["params"], groups[0]["params"], strict=True))
        if _is_first_release(saved):
            sections = saved.section("curvature").sections("layers", len(firsts))
        else:
            sections = [
                saved.section("state").section(keys[p]).section("curvature") for p in firsts
            ]
        curvatures = dict(zip(firsts, self._engine.read_layers(sections), strict=True))
        slots = self._slots(self._checked_group(groups[1])) if groups[1:] else _ADAM.slots()
        for (param, key), label in zip(keys.items(), labels_of(self.param_groups)[0], strict=True):
            entries, state = dict(states.pop(key, {})), {}
            entries.pop("curvature", None)
            if _has_moments(entries):
                state = checked_copy(label, param, entries, slots, param.dtype)
            if param in curvatures:
                state["curvature"] = curvatures[param]
                steps = curvatures[param].counts.steps
                if not _has_moments(state) and entries.get("step", steps) != steps:
                    raise ValueError(
                        f"Adam has stepped {label}, but its moments were not loaded. "
                        "torch.distributed.checkpoint loads only the entries that an optimizer "
                        "has already, so take a step first"
                    )
            states[param] = state
        return states

    def _adopt(self, states: States) -> None:
        super()._adopt(states)
        self._follow_layers()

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
        known = {param for group in self.param_groups for param in group["params"]}
        for name, parameter in self._model.named_parameters():
            if parameter.requires_grad and parameter not in known:
                raise ValueError(
                    f"{name} was not a trainable parameter when this optimizer was made; "
                    "make a new optimizer"
                )


def _rates(group: Mapping[str, Any] | SavedFields) -> Rates:
    others = (as_number(key, group[key]) for key in ("damping", "weight_decay"))
    return checked_rates(0.0, *others)._replace(lr=current_lr({"lr": group["lr"]}))


def _has_moments(state: Mapping[str, Any]) -> bool:
    return "exp_avg" in state


def _parameters(name: str, params: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    if isinstance(params, Iterable) and not isinstance(params, torch.Tensor):
        listed = list(params)
        if all(isinstance(param, torch.Tensor) for param in listed):
            return listed
    raise TypeError(f"{name} must be an iterable of parameters, such as layer.parameters()")


def _is_first_release(saved: SavedFields) -> bool:
    """That kept the curvature beside `state` and `param_groups`, where checkpoints drop it."""
    return saved.entries.get("kind") == "torch.KBFGS"
