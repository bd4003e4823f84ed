"""A physics-informed network, trained by `fastopt.interop.torch.LBFGS`.

It learns the temperature u(x, t) of a rod, and the rod's unknown diffusivity k, from the heat
equation ∂u/∂t = k ∂²u/∂x², the two cold ends, and 40 readings. A bound keeps k positive.

    python examples/physics_informed.py [--optimizer torch] [--loss 1e-5]
"""

import argparse
import math
import time
from typing import Any

import torch

import fastopt
import fastopt.interop.torch

TRUE_DIFFUSIVITY = 0.1


def true_temperature(points: torch.Tensor) -> torch.Tensor:
    """The solution at rows of (x, t), from which the readings are taken."""
    x, t = points.unbind(1)
    return sum(
        torch.sin(wave * x) * torch.exp(-TRUE_DIFFUSIVITY * wave**2 * t)
        for wave in (math.pi, 2 * math.pi)
    )


class Rod(torch.nn.Module):
    """The network for u, the diffusivity, and the points at which they are judged."""

    def __init__(
        self, seed: int = 0, width: int = 20, points: int = 256, dtype: torch.dtype = torch.float64
    ) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.diffusivity = torch.nn.Parameter(torch.tensor(0.5))
            self.network = torch.nn.Sequential(
                torch.nn.Linear(2, width),
                torch.nn.Tanh(),
                torch.nn.Linear(width, width),
                torch.nn.Tanh(),
                torch.nn.Linear(width, 1),
            )
            self.inside = torch.rand(points, 2, dtype=dtype, requires_grad=True)
            readings, ends = torch.rand(2, 40, 2, dtype=dtype)
        ends[:, 0] = ends[:, 0].round()
        self.known = torch.cat([readings, ends])
        self.measured = true_temperature(self.known)
        self.to(dtype)

    def forward(self, points: torch.Tensor) -> Any:
        return self.network(2 * points - 1).squeeze(1)

    def loss(self) -> Any:
        def derivatives(values: torch.Tensor) -> Any:
            return torch.autograd.grad(values.sum(), self.inside, create_graph=True)[0].unbind(1)

        u_x, u_t = derivatives(self(self.inside))
        u_xx, _ = derivatives(u_x)
        residual = u_t - self.diffusivity * u_xx
        return residual.square().mean() + 10 * (self(self.known) - self.measured).square().mean()


def make_optimizer(rod: Rod, name: str, *, bounded: bool = True) -> Any:
    """PyTorch's optimizer has no bounds. Otherwise the two are made and used alike."""
    params = list(rod.parameters())
    if name == "torch":
        return torch.optim.LBFGS(params, line_search_fn="strong_wolfe")
    lower = [0.0 if param is rod.diffusivity else None for param in params]
    bounds = fastopt.Bounds(lb=lower) if bounded else None
    return fastopt.interop.torch.LBFGS(params, line_search_fn="strong_wolfe", bounds=bounds)


def train(rod: Rod, optimizer: Any, target: float, steps: int = 500) -> tuple[float, int]:
    """Step until the loss is below the target. Returns the loss, and the number of evaluations."""
    losses = []

    def closure() -> Any:
        optimizer.zero_grad()
        loss = rod.loss()
        loss.backward(inputs=list(rod.parameters()))
        losses.append(loss.item())
        return loss

    for _ in range(steps):
        optimizer.step(closure)
        if losses[-1] < target:
            break
    return losses[-1], len(losses)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Find a rod's diffusivity from 40 readings.")
    parser.add_argument("--optimizer", choices=["fastopt", "torch"], default="fastopt")
    parser.add_argument("--loss", type=float, default=1e-4, help="stop below this loss")
    options = parser.parse_args(arguments)
    rod, begun = Rod(), time.perf_counter()
    loss, evaluations = train(rod, make_optimizer(rod, options.optimizer), options.loss)
    print(
        f"loss {loss:.2e} after {evaluations} evaluations, in {time.perf_counter() - begun:.1f} s"
    )
    print(f"diffusivity {rod.diffusivity.item():.4f}, truly {TRUE_DIFFUSIVITY}")


if __name__ == "__main__":
    main()
