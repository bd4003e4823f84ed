"""Calls each family once, in an environment that has the wheel and no extras."""

from importlib.resources import files

import numpy as np

import fastopt

assert "site-packages" in fastopt.__file__
assert files("fastopt").joinpath("py.typed").is_file()
assert fastopt.studies.coal_disasters().sum() == 191

run = fastopt.stochastic_adam(
    lambda x, rng: x + rng.normal(size=2), [1.0, 1.0], 100, lr=0.05, n_samples=4, seed=0, workers=2
)
assert abs(run.x).max() < 0.5

assert fastopt.minimize(lambda x: (x @ x, 2 * x), np.ones(3), jac=True).success
assert fastopt.primal_dual.solve(np.eye(2), [3.0, 0.1], fastopt.primal_dual.L1(1.0)).success

try:
    fastopt.interop.torch  # noqa: B018
except ImportError as error:
    assert "torch extra" in str(error)
else:
    raise AssertionError("PyTorch was installed, although no extra was asked for")
