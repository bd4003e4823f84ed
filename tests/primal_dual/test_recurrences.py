"""The iterations beside their formulas, written out with dense matrices and no shortcuts."""

import itertools

import numpy as np
import pytest

from fastopt.primal_dual.methods import METHODS
from tests.primal_dual.problems import FUSED, problem_of

A, b = FUSED.A, FUSED.b
D = FUSED.penalty._structure(FUSED.p).matrix.toarray()
RNG = np.random.default_rng(0)
X0, Y0 = RNG.standard_normal(FUSED.p), RNG.uniform(-1, 1, len(D))
STEPS = 12


def g(x):
    return A.T @ (A @ x - b)


def project(y):
    return np.clip(y, -FUSED.lam, FUSED.lam)


def assert_ends_at(x, y, method, **options):
    iterates = METHODS[method](**options).start(problem_of(FUSED), X0, Y0, STEPS)
    found_x, found_y = next(itertools.islice(iterates, STEPS - 1, None))
    np.testing.assert_allclose(found_x, x, atol=1e-11)
    np.testing.assert_allclose(found_y, y, atol=1e-11)


@pytest.mark.parametrize("kappa", [-1, -0.5, 0, 0.7, 1])
def test_forward_backward(kappa):
    x, y, tau, sigma, rho = X0, Y0, 2e-3, 5.0, 1.3
    for _ in range(STEPS):
        y_hat = project(y + sigma * D @ (x - tau * (1 - kappa) * (g(x) + D.T @ y)))
        x_hat = x - tau * (g(x) + D.T @ ((1 + kappa) * y_hat - kappa * y))
        x, y = x + rho * (x_hat - x), y + rho * (y_hat - y)
    assert_ends_at(x, y_hat, "fb", kappa=kappa, tau=tau, sigma=sigma, relaxation=rho)


def test_forward_backward_forward():
    tau, omega, a1, a2 = 5e-4, 30.0, 0.03, 0.02
    x, y, x_old, y_old, sigma = X0, Y0, X0, Y0, omega**2 * tau
    for _ in range(STEPS):
        xt = x - tau * (g(x) + D.T @ y) + a1 * (x - x_old)
        yt = project(y + sigma * D @ x + a1 * (y - y_old))
        x_new = xt + tau * D.T @ (y - yt) + a2 * (x - x_old) + tau * (g(x) - g(xt))
        y_new = yt + sigma * D @ (xt - x) + a2 * (y - y_old)
        x, y, x_old, y_old = x_new, y_new, x, y
    assert_ends_at(x, yt, "fbf", alpha1=a1, alpha2=a2, tau=tau, weight=omega)


@pytest.mark.parametrize("bounded", [True, False])
@pytest.mark.parametrize(
    ("preset", "alpha", "beta", "P", "Q", "unbounded_Q"),
    [
        ("chen", -1, 0, 1, 1, 16 / 3),
        ("loris-verhoeven", 0, 0, 1, 2, 8 / 3),
        ("midpoint", -0.5, 0.5, 4 / 3, 10 / 3, 10 / 3),
        ("condat-vu", -1, 1, 2, 4, 16 / 3),
    ],
)
def test_acceleration(preset, alpha, beta, P, Q, unbounded_Q, bounded):
    problem, omega = problem_of(FUSED), 4.0
    L, d = problem.L, problem.d
    x, x_old, x_bar, y, y_old, y_bar, tau_old = X0, X0, X0, Y0, Y0, Y0, 0
    for k in range(1, STEPS + 1):
        tau, sigma = k / (2 * P * L + k * Q * omega * d), omega / d
        if not bounded:
            tau, sigma = k / (8 / 3 * L + unbounded_Q * STEPS * omega * d), omega * k / (STEPS * d)
        rho, theta, delta = 2 / (k + 1), (k - 1) / k, y - y_old
        grad = g((1 - rho) * x_bar + rho * x)
        v = D.T @ (y + theta * ((1 + beta) * tau_old / tau - beta) * delta)
        u = D @ (x - alpha * theta * (x - x_old)) - tau * (1 + alpha) * D @ (grad + v)
        y_new = project(y + sigma * u)
        x_new = x - tau * (grad + D.T @ (y_new + beta * (y_new - y) - beta * theta * delta))
        x, y, x_old, y_old, tau_old = x_new, y_new, x, y, tau
        x_bar, y_bar = x_bar + rho * (x - x_bar), y_bar + rho * (y - y_bar)
    assert_ends_at(x_bar, y_bar, "accelerated", preset=preset, bounded=bounded, weight=omega)
