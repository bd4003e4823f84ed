"""Ctrl-C inside `torch.no_grad`'s own entry or exit would leave autograd off for good."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def restoring_grad_mode(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        enabled = torch.is_grad_enabled()
        try:
            return function(*args, **keywords)
        except BaseException:
            torch.set_grad_enabled(enabled)
            raise

    return wrapper
