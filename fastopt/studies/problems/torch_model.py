"""A PyTorch module and its losses, as gradient estimators."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from fastopt import _checks
from fastopt._intake import Tree, is_tensor
from fastopt.stochastic.samples import Parts
from fastopt.stochastic.streams import globals_seeded_from

Loss = Callable[..., Any]


class TorchProblem:
    """What `from_torch` returns. `fastopt study FILE.py:NAME` accepts one too.

    Attributes:
        estimators: For each loss, its gradient as `grad(x, rng)`.
        gradient: That of the exact loss as a function of x, for `reference`, or None.
        objective: The exact loss as a function of x, or None.
    """

    def __init__(self, model: Any, losses: Mapping[str, Loss], exact: Loss | None) -> None:
        self._model = model
        self.estimators = {name: partial(_sample, model, loss) for name, loss in losses.items()}
        self.gradient = exact and partial(_gradient, model, partial(_total, exact))
        self.objective = exact and partial(_value, model, exact)

    @property
    def x0(self) -> dict[str, Any]:
        """A copy of the trainable parameters as they are now, by name."""
        return {name: each.detach().clone() for name, each in _trainable(self._model).items()}


def from_torch(
    model: Any, losses: Mapping[str, Loss], *, exact: Loss | None = None
) -> TorchProblem:
    """Make gradient estimators of a module's losses, for `measure`, `compare` and `Tracker`.

    For each sample, the model's trainable parameters take the values in x, and PyTorch's, NumPy's
    and Python's global generators are seeded from the sample's stream. So all the losses meet the
    same noise, and workers give the same samples. Afterwards the generators, the model's
    parameters, buffers, attributes and `.grad` are as they were.

    Args:
        model: A `torch.nn.Module`. It is not copied, so later changes to it count.
        losses: By name, functions `loss(model, rng)` that return a tensor of one element to
            differentiate, or a dict of named terms that add up to one, which are measured too.
        exact: A function `exact(model)` that gives the expected loss, if that can be computed.

    Returns:
        A problem with `x0`, a dict of the trainable parameters by name, and `estimators`. With
        `exact` it also has a `gradient` and an `objective`, both functions of x.
    """
    if not any(base.__module__ == "torch.nn.modules.module" for base in type(model).__mro__):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not isinstance(losses, Mapping):
        raise TypeError(f"losses must be a dict of functions by name, got {type(losses).__name__}")
    for name, loss in losses.items():
        _checks.function(f"losses[{name!r}]", loss)
    if not _trainable(model):
        raise ValueError("model has no parameter that requires a gradient")
    return TorchProblem(model, losses, None if exact is None else _checks.function("exact", exact))


def _trainable(model: Any) -> dict[str, Any]:
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def _sample(model: Any, loss: Loss, x: Any, rng: np.random.Generator) -> Any:
    with globals_seeded_from(rng):
        return _gradient(model, lambda model: loss(model, rng), x)


def _gradient(model: Any, loss: Loss, x: Any) -> Any:
    import torch

    # The caller's loop may have turned autograd off.
    with torch.inference_mode(False), torch.enable_grad(), _placed_at(model, x) as parameters:
        value = loss(model)
        terms = value if isinstance(value, Mapping) else {"loss": value}
        terms = {name: _scalar(term) for name, term in terms.items()}
        if not any(term.requires_grad for term in terms.values()):
            raise ValueError("the loss does not depend on the model's trainable parameters")
        gradients = {name: _derivative(term, parameters) for name, term in terms.items()}
    return Parts(**gradients) if isinstance(value, Mapping) else gradients["loss"]


def _value(model: Any, loss: Loss, x: Any) -> float:
    with _placed_at(model, x):
        return float(_total(loss, model).detach())


def _total(loss: Loss, model: Any) -> Any:
    value = loss(model)
    return sum(map(_scalar, value.values() if isinstance(value, Mapping) else [value]))


def _scalar(value: Any) -> Any:
    if not is_tensor(value):
        raise TypeError(f"the loss must be a tensor, got {type(value).__name__}")
    if value.numel() != 1:
        raise ValueError(f"the loss has shape {tuple(value.shape)}; it must have one element")
    return value


def _derivative(term: Any, parameters: dict[str, Any]) -> dict[str, Any]:
    import torch

    found: Any = [None] * len(parameters)
    if term.requires_grad:
        inputs = list(parameters.values())
        found = torch.autograd.grad(term, inputs, retain_graph=True, allow_unused=True)
    return {
        name: torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
        for (name, parameter), gradient in zip(parameters.items(), found, strict=True)
    }


@contextmanager
def _placed_at(model: Any, x: Any) -> Iterator[dict[str, Any]]:
    """Lend the model other values for a block, and yield its trainable parameters.

    The parameters stay the same objects, so a loss may have captured them. Their own memory is
    never written, so a graph that the caller has yet to run backwards stays valid.
    """
    import torch

    parameters = _trainable(model)
    values = Tree("the model's parameters", parameters).leaves("x", x)
    with ExitStack() as restore:
        for module in model.modules():
            restore.callback(_restore_attributes, module, dict(vars(module)))
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                restore.callback(setattr, module, name, buffer)
                setattr(module, name, buffer.clone())
        for (name, parameter), value in zip(parameters.items(), values, strict=True):
            value = torch.as_tensor(value).detach().to(parameter.device, parameter.dtype)
            if value.is_inference():  # Autograd refuses those.
                value = value.clone()
            if value.shape != parameter.shape:
                raise ValueError(
                    f"x[{name!r}] has shape {tuple(value.shape)}; "
                    f"it must have shape {tuple(parameter.shape)}"
                )
            restore.callback(setattr, parameter, "grad", parameter.grad)
            restore.callback(setattr, parameter, "data", parameter.data)
            parameter.grad, parameter.data = None, value
        yield parameters


def _restore_attributes(module: Any, attributes: dict[str, Any]) -> None:
    for added in vars(module).keys() - attributes.keys():
        del vars(module)[added]
    vars(module).update(attributes)
