"""Small objectives for the tests of `minimize`, which run on every back end."""

import numpy as np
from scipy.special import expit

START = np.array([[-1.2, 1.0, 0.5], [0.3, -0.4, 2.0]])
CENTRE = np.arange(6.0).reshape(2, 3) / 4
STIFFNESS = np.geomspace(1, 20, 6).reshape(2, 3)


def bowl(x):
    """Convex, coupled and not quadratic, with its minimum of 3 at `CENTRE`. It keeps x's dtype."""
    offset, stiffness = x - CENTRE.astype(x.dtype), STIFFNESS.astype(x.dtype)
    total = offset.sum()
    return 3 + (stiffness * offset**2).sum() / 2 + total**4 / 4, stiffness * offset + total**3


def rosenbrock(x):
    valley = x[1:] - x[:-1] ** 2
    gradient = np.zeros_like(x)
    gradient[:-1] = -400 * x[:-1] * valley - 2 * (1 - x[:-1])
    gradient[1:] += 200 * valley
    return (100 * valley**2 + (1 - x[:-1]) ** 2).sum(), gradient


def float32_regression(seed, penalty):
    """A logistic loss in 20 weights that is worked in float32, but given back in float64."""
    rng = np.random.default_rng(seed)
    A = (rng.standard_normal((500, 20)) * np.geomspace(0.1, 3, 20)).astype("float32")
    labels = (rng.random(500) < expit(A @ rng.standard_normal(20))).astype("float32")

    def fun(w):
        z = A @ w.astype("float32")
        loss, gradient = np.mean(np.logaddexp(0, z) - labels * z), (expit(z) - labels) @ A / 500
        return float(loss) + penalty * w @ w / 2, gradient + penalty * w

    return fun


def on(backend, fun):
    """A NumPy objective as one that takes and gives the back end's arrays."""

    def moved(x):
        value, gradient = fun(backend.host(x))
        return backend.array(value), backend.array(gradient)

    return moved
