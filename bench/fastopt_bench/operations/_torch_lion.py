"""Lion in PyTorch's operations, since `torch.optim` has none: a rival, and the tests' oracle."""

from typing import Any

import torch


class Lion(torch.optim.Optimizer):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        maximize: bool = False,
        foreach: bool | None = None,  # There is only the one form.
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, defaults)

    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    self._move(param.detach(), param.grad, self.state[param], group)
        return loss

    @staticmethod
    def _move(x: Any, grad: Any, state: dict[str, Any], group: dict[str, Any]) -> None:
        if not state:
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(x))
        state["step"] += 1
        (beta1, beta2), m = group["betas"], state["exp_avg"]
        sign = -1 if group["maximize"] else 1
        if group["weight_decay"]:
            x.mul_(1 - group["lr"] * group["weight_decay"])
        x.sub_(m.mul(beta1).add_(grad, alpha=sign * (1 - beta1)).sign_(), alpha=group["lr"])
        m.mul_(beta2).add_(grad, alpha=sign * (1 - beta2))
