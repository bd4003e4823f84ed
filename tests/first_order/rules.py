"""The rules' rows, which the benchmark shares, as the settings that the tests go through."""

from typing import NamedTuple

import numpy as np
import pytest

import fastopt
from fastopt_bench.operations._rules import RULES, RuleRow, pytorch_class


class Setting(NamedTuple):
    rule: RuleRow
    keywords: dict

    @property
    def name(self):
        return self.rule.name

    @property
    def moment_count(self):
        return len(self.rule.slots(self.keywords))

    def step(self, param, grad, moments, step):
        self.rule.step(param, grad, *moments, step=step, **self.keywords)

    def optimizer(self, params, **keywords):
        return getattr(fastopt, self.name)(params, **self.keywords | keywords)


SETTINGS = {
    label: Setting(rule, {"lr": 0.1, **keywords})
    for rule in RULES
    for label, keywords in rule.tested.items()
}
RULE_NAMES = [rule.name for rule in RULES]
CLASS_NAMES = [*RULE_NAMES, "YellowFin"]
every_setting = pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)


def assert_close(actual, expected):
    """To within a few dozen roundings of numbers of order one."""
    assert actual.dtype == expected.dtype
    tolerance = 32 * np.finfo(actual.dtype).eps
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def pytorch_result(torch, setting, params, grads_by_step, max_norm=None):
    """The parameters after unfused PyTorch has taken these steps. The fused one ignores strides."""
    tensors = [torch.tensor(param) for param in params]
    optimizer = pytorch_class(setting.name)(tensors, foreach=False, **setting.keywords)
    for grads in grads_by_step:
        norm = np.sqrt(sum(np.square(g, dtype=float).sum() for g in grads if g is not None))
        factor = float(min(1, (max_norm or norm) / norm)) if norm else 1.0
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = None if grad is None else torch.tensor(grad) * factor
        optimizer.step()
    return [tensor.numpy() for tensor in tensors]
