"""PyTorch's wrapper around `step`, which runs its hooks and names it in profiles."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

_GLOBALS = register_optimizer_step_pre_hook.__globals__  # `torch.optim` hides that module.


def hooked_when_watched(step: Callable[..., Any]) -> Callable[..., Any]:
    """`Optimizer.profile_hook_step`, which is a quarter of a small step, only where it has work.

    Telling takes private names, so they are tried before use.
    """
    hooked = Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def wrapper(optimizer: Optimizer, /, *args: Any, **keywords: Any) -> Any:
        is_needed = torch.compiler.is_compiling() or any(_watchers(optimizer))
        return (hooked if is_needed else step)(optimizer, *args, **keywords)

    return wrapper if watchers_show() else hooked


def may_have_hooks(optimizer: Optimizer) -> bool:
    """Whether any of the user's hooks may run around `step`."""
    return not watchers_show() or any(_watchers(optimizer)[:-1])


def _watchers(optimizer: Optimizer) -> tuple[Any, ...]:
    return (
        optimizer._optimizer_step_pre_hooks,
        optimizer._optimizer_step_post_hooks,
        _GLOBALS["_global_optimizer_pre_hooks"],
        _GLOBALS["_global_optimizer_post_hooks"],
        profiler._is_profiler_enabled,
    )


@functools.cache
def watchers_show() -> bool:
    """Whether this release of PyTorch keeps every kind of hook where `_watchers` looks."""

    class Probe(Optimizer):  # A class of its own, since making an optimizer patches its class.
        pass

    def hook(*_: object) -> None:
        pass

    probe = Probe([{"params": []}], {})
    registers = (
        probe.register_step_pre_hook,
        probe.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    )
    try:
        for position, register in enumerate(registers):
            with register(hook):
                if hook not in _watchers(probe)[position].values():
                    return False
    except (AttributeError, KeyError):
        return False
    return True
