"""One table of rules and settings, which drives the tests of functions, classes and plug-ins."""

from typing import NamedTuple

import numpy as np
import pytest

import fastopt


class Setting(NamedTuple):
    name: str  # The class, in fastopt and in PyTorch.
    keywords: dict

    @property
    def moment_count(self):
        if self.name == "SGD":
            return int("momentum" in self.keywords)
        return 1 if self.name == "Adagrad" else 2 + self.keywords.get("amsgrad", False)

    def step(self, param, grad, moments, step):
        """The step function that matches the class."""
        keywords = dict(self.keywords, step=step)
        if self.name == "SGD":
            return fastopt.sgd_step(param, grad, *moments, **keywords)
        if self.name == "Adagrad":
            return fastopt.adagrad_step(param, grad, *moments, **keywords)
        if keywords.pop("amsgrad", False):
            keywords["max_exp_avg_sq"] = moments[2]
        if self.name == "AdamW":
            keywords["decoupled_weight_decay"] = True
        return fastopt.adam_step(param, grad, *moments[:2], **keywords)


SETTINGS = {
    "sgd": Setting("SGD", {"lr": 0.1, "weight_decay": 0.1, "maximize": True}),
    "momentum": Setting("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3}),
    "nesterov": Setting("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    "adam": Setting("Adam", {"lr": 0.1}),
    "adam-coupled": Setting("Adam", {"lr": 0.1, "weight_decay": 0.2, "maximize": True, "eps": 0.1}),
    "amsgrad": Setting("Adam", {"lr": 0.1, "betas": (0.5, 0.6), "amsgrad": True}),
    "adamw": Setting("AdamW", {"lr": 0.1, "weight_decay": 0.3}),
    "adagrad": Setting("Adagrad", {"lr": 0.1, "lr_decay": 0.2, "weight_decay": 0.1}),
}
every_setting = pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)


def assert_close(actual, expected):
    """To within a few dozen roundings of numbers of order one."""
    assert actual.dtype == expected.dtype
    tolerance = 32 * np.finfo(actual.dtype).eps
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def pytorch_result(torch, setting, params, grads_by_step, max_norm=None):
    """The parameters after unfused PyTorch has taken these steps. The fused one ignores strides."""
    tensors = [torch.tensor(param) for param in params]
    optimizer = getattr(torch.optim, setting.name)(tensors, foreach=False, **setting.keywords)
    for grads in grads_by_step:
        norm = np.sqrt(sum(np.square(g, dtype=float).sum() for g in grads if g is not None))
        factor = float(min(1, (max_norm or norm) / norm)) if norm else 1.0
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = None if grad is None else torch.tensor(grad) * factor
        optimizer.step()
    return [tensor.numpy() for tensor in tensors]
