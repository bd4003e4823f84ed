"""What the tests that all rules share do not reach."""

import numpy as np
import pytest

import fastopt
from tests.first_order.rules import assert_close
from tests.support.optional import need


def test_lion_matches_optax_at_zero_nan_and_infinity_too(backend):
    optax = need("optax")
    start, *grads = np.random.default_rng(0).standard_normal((5, 40)).astype("float32")
    grads[0][:4] = 0, np.nan, np.inf, -np.inf
    lion, expected, x = optax.lion(0.1, weight_decay=0.3), start, backend.array(start)
    state, optimizer = lion.init(start), fastopt.Lion(x, lr=0.1, weight_decay=0.3)
    for grad in grads:
        update, state = lion.update(grad, state, expected)
        expected = expected + np.asarray(update)
        optimizer.step(backend.array(grad))
        assert_close(backend.host(x), expected)


def test_a_variance_that_rounding_left_below_zero_gives_no_nan(backend):
    x, v, m = (backend.array([start] * 40, "float32") for start in (0, 1 - 2**-20, 1))
    fastopt.rmsprop_step(x, [1] * 40, v, grad_avg=m, lr=1.0, alpha=0.25)
    np.testing.assert_allclose(backend.host(x), -(2**11), 1e-4)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"momentum": 0.9}, "momentum_buffer is needed"),
        ({"momentum_buffer": np.zeros(2)}, "momentum must be above 0"),
        ({"grad_avg": np.zeros(3)}, r"grad_avg has shape \(3,\)"),
        ({"alpha": 1.5}, "alpha must be"),
    ],
)
def test_rmsprop_refuses_slots_and_settings_that_do_not_fit(keywords, message):
    arrays = np.ones((3, 2))
    with pytest.raises(ValueError, match=message):
        fastopt.rmsprop_step(*arrays, lr=0.1, **keywords)
    assert (arrays == 1).all()
