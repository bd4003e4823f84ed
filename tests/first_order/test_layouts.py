"""Large arrays in other layouts and dtypes give the bits of plain ones, with no copy in a step."""

import numpy as np
import pytest

import fastopt
from tests.support.backends import only
from tests.support.memory import peak_bytes
from tests.support.optional import need

SHAPES = [(9001,), (3001, 3), (33, 513), (515, 31), (7, 40, 3, 11), (1, 600, 1, 500)]


def scattered(rng, values):
    """The values, unaligned, with axes in any order and each perhaps reversed or with gaps."""
    order, steps = rng.permutation(values.ndim), rng.choice([1, 1, 1, -1, 2], values.ndim)
    shape = np.array(values.shape) * abs(steps) + rng.choice([0, 0, 3], values.ndim)
    memory = np.zeros(shape.prod() * values.itemsize + 1, "uint8")[1:].view(values.dtype)
    whole = memory.reshape(shape[order]).transpose(np.argsort(order))
    view = whole[tuple(slice(None, None, step) for step in steps)][tuple(map(slice, values.shape))]
    view[...] = values
    return view, memory


@pytest.mark.parametrize(("own", "given"), [("f4", "f4"), ("f4", "f8"), ("f8", "f4")])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_step_writes_the_same_bits_and_nothing_beside_them(shape, own, given):
    rng = np.random.default_rng(0)
    for _ in range(6):
        plain = [1 + rng.random(shape).astype(dtype) for dtype in (own, given, own, own)]
        views, memories = zip(*(scattered(rng, array) for array in plain), strict=True)
        fastopt.adam_step(*views, step=3, lr=0.1)
        fastopt.adam_step(plain[0], plain[1].astype(own), *plain[2:], step=3, lr=0.1)
        for view, memory, expected in zip(views, memories, plain, strict=True):
            np.testing.assert_array_equal(view, expected)
            assert np.count_nonzero(memory) == view.size


@only("cpu", "generic")
@pytest.mark.parametrize(
    "make",
    [fastopt.Adam, lambda params: fastopt.Adam(params, max_grad_norm=1.0), fastopt.YellowFin],
)
def test_an_optimizer_takes_other_layouts_at_every_step(backend, make):
    rng = np.random.default_rng(1)
    plain = [rng.standard_normal(shape) for shape in [*SHAPES[:5], (4, 5), (200, 100)]]
    params = [scattered(rng, p)[0] if i % 2 else p.copy() for i, p in enumerate(plain)]
    ours, control = make(params), make(plain)
    for _ in range(4):
        grads = [rng.standard_normal(p.shape).astype(rng.choice(["f4", "f8"])) for p in plain]
        given = [scattered(rng, g)[0] if rng.random() < 0.6 else g for g in grads]
        grads[2] = given[2] = None
        assert ours.step(given).applied and control.step(grads).applied
    for param, expected in zip(params, plain, strict=True):
        np.testing.assert_allclose(param, expected, rtol=0, atol=1e-12)


def test_a_broadcast_gradient_is_read_and_one_inside_the_parameter_refused():
    x = np.zeros((300, 300))
    fastopt.sgd_step(x, np.broadcast_to(np.arange(300.0)[:, None], x.shape), lr=1.0)
    assert (-np.arange(300) == x.T).all()
    optimizer = fastopt.SGD(x)
    for step in (optimizer.step, lambda grad: fastopt.sgd_step(x, grad, lr=1.0)):
        with pytest.raises(ValueError, match="overlaps"):
            step(x.T)


def test_a_float64_gradient_beyond_float32_is_not_finite():
    x = np.ones(10_000, "float32")
    assert not fastopt.Adam(x, skip_nonfinite=True).step(np.full(x.size, 1e39)).applied


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_views_are_clipped_in_place(shape):
    rng = np.random.default_rng(2)
    values = 1 + rng.random(shape)
    view, memory = scattered(rng, values)
    norm = np.linalg.norm(values.ravel())
    assert fastopt.clip_by_global_norm(view, 1.0) == pytest.approx(norm, rel=1e-13)
    np.testing.assert_allclose(view, values / norm, rtol=1e-13)
    assert np.count_nonzero(memory) == view.size


def test_a_transposed_float64_gradient_is_not_copied():
    x, grad = np.ones((1000, 2000), "float32")[:, ::2], np.ones((1000, 1000)).T
    optimizer = fastopt.Adam(x)
    optimizer.step(grad)
    assert peak_bytes(lambda: optimizer.step(grad)) < x.nbytes / 4


@pytest.mark.parametrize(("dtype", "transposed"), [("f4", True), ("f8", False)])
def test_a_tensor_that_is_widened_on_the_way_in_is_still_read_by_its_own_layout(dtype, transposed):
    values = need("torch").arange(10_000).remainder(97).reshape(100, 100).bfloat16()
    grad, x = values.T if transposed else values, np.zeros((100, 100), dtype)
    fastopt.SGD([x], lr=1.0).step([grad])
    np.testing.assert_array_equal(x, -grad.float().numpy())
