import copy

import numpy as np
import pytest

import fastopt
from fastopt.first_order.rule import Optimizer
from tests.first_order.rules import (
    CLASS_NAMES,
    RULE_NAMES,
    assert_close,
    every_setting,
    pytorch_class,
    pytorch_result,
)
from tests.support.backends import only
from tests.support.layouts import laid_out, untouched_around
from tests.support.memory import peak_bytes
from tests.support.optional import need

KINDS = [
    ((5, 3), "float32", "C"),
    ((), "float64", "C"),
    ((0, 2), "float32", "C"),
    ((4, 6), "float64", "Fortran"),
    ((300,), "float32", "C"),
    ((2, 3, 4), "float32", "strided"),
    ((2, 3, 4), "float32", "permuted"),
]
every_class = pytest.mark.parametrize("make", [getattr(fastopt, name) for name in CLASS_NAMES])


def draw(rng):
    return [np.asarray(rng.standard_normal(shape), dtype) for shape, dtype, _ in KINDS]


def snapshot(optimizer, *params):
    return copy.deepcopy((optimizer.state_dict(), params))


@every_setting
@pytest.mark.parametrize("max_norm", [None, 3.0])
def test_mixed_tensors_with_missing_gradients_match_pytorch(backend, setting, max_norm):
    rng = np.random.default_rng(0)
    start, *steps = (draw(rng) for _ in range(5))
    steps[0][0] = steps[1][3] = steps[2][4] = None
    placed = [laid_out(backend, value, kind[2]) for value, kind in zip(start, KINDS, strict=True)]
    optimizer = setting.optimizer([view for view, _ in placed], max_grad_norm=max_norm)
    for grads in steps:
        given = [None if grad is None else backend.array(grad) for grad in grads]
        info = optimizer.step(given)
        assert info.applied
        assert info.grad_norm == (max_norm and pytest.approx(fastopt.global_norm(given)))
        np.testing.assert_array_equal(backend.host(given[6]), grads[6])
    expected = pytorch_result(need("torch"), setting, start, steps, max_norm)
    for (view, buffer), wanted in zip(placed, expected, strict=True):
        assert_close(backend.host(view), wanted)
        assert untouched_around(backend, view, buffer)


@pytest.mark.parametrize("name", RULE_NAMES)
def test_the_defaults_are_pytorchs(name):
    torch = need("torch")
    state = getattr(fastopt, name)(np.ones(1)).state_dict()
    ours = {"lr": state["lr"], **state["settings"]}
    ours.pop("eps_mode", None)
    theirs = pytorch_class(name)([torch.ones(1)]).defaults
    assert ours == {key: theirs[key] for key in ours}


def test_every_public_rule_has_a_row():
    classes = {name: getattr(fastopt, name) for name in fastopt.__all__}
    rules = [name for name, value in classes.items() if Optimizer in getattr(value, "__mro__", ())]
    assert sorted(rules) == sorted(RULE_NAMES)


def test_tensors_of_a_dtype_take_one_launch_whatever_their_step_counts(backend):
    params = [backend.array(np.ones(size), "float32") for size in (3, 500, 40)]
    grads = [backend.xp.ones_like(param) for param in params]
    optimizer = fastopt.AdamW(params)
    optimizer.step([grads[0], None, None])
    with backend.expect(launches=1, waits=0):
        optimizer.step(grads)
    assert [entry["step"] for entry in optimizer.state_dict()["params"].values()] == [2, 1, 1]
    guarded = fastopt.AdamW([*params, backend.array([1.0])], max_grad_norm=1, skip_nonfinite=True)
    with backend.expect(waits=1):
        assert guarded.step([*grads, [1.0]]).grad_norm == pytest.approx(544**0.5)


def test_threads_share_many_tensors_without_gaps_or_temporaries():
    rng = np.random.default_rng(1)
    sizes = [1, 0, 900_001, 17, 0, 300_000, 5]
    params, grads = ([rng.standard_normal(size, "float32") for size in sizes] for _ in range(2))
    expected = copy.deepcopy(params)
    optimizer, oracle = (fastopt.Adam(arrays, max_grad_norm=1.0) for arrays in (params, expected))
    optimizer.step(grads)
    peak = peak_bytes(lambda: optimizer.step(grads))
    assert peak < grads[5].nbytes / 4
    with fastopt.use_backend("generic"):
        for _ in range(optimizer.steps):
            oracle.step(grads)
    assert_close(np.concatenate(params), np.concatenate(expected))


def test_a_dict_is_matched_by_key_and_a_schedule_counts_applied_steps():
    params = {"a": np.zeros(1), "b": np.zeros(1)}
    optimizer = fastopt.SGD(params, lr=lambda step: 10.0**step, skip_nonfinite=True)
    optimizer.step({"b": [2], "a": [1]})
    optimizer.step({"b": [np.nan], "a": [1]})
    assert optimizer.step({"b": None, "a": None}) == (False, None)
    optimizer.step({"b": None, "a": [1]})
    assert (params["a"][0], params["b"][0], optimizer.steps) == (-110, -20, 2)
    optimizer.lr = 0.5
    optimizer.step({"b": [2], "a": None})
    assert params["b"][0] == -21


@every_class
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_skipped_step_changes_nothing_and_says_so(backend, make, bad):
    params = [backend.array([1.0, 2.0]), backend.array([3.0], "float32")]
    optimizer = make(params, skip_nonfinite=True)
    optimizer.step([[1, 1], [1]])
    state, values = optimizer.state_dict(), list(map(backend.host, params))
    np.testing.assert_equal(tuple(optimizer.step([[1, 1], [bad]])), (False, bad))
    np.testing.assert_equal(list(map(backend.host, params)), values)
    after = optimizer.state_dict()
    assert after["steps"] == 1
    for key, entry in state["params"].items():
        for name, value in entry.items():
            assert bool(backend.xp.all(backend.xp.asarray(after["params"][key][name] == value)))


def test_clipping_alone_refuses_a_norm_that_is_not_finite():
    x = np.ones(2)
    optimizer = fastopt.Adam(x, max_grad_norm=1.0)
    before = snapshot(optimizer, x)
    with pytest.raises(ValueError, match=r"norm is nan.*skip_nonfinite"):
        optimizer.step([1.0, np.nan])
    np.testing.assert_equal(snapshot(optimizer, x), before)


@every_class
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda a, b: [np.ones(2)], ValueError, "grads has 1 entries; it must have 2"),
        (lambda a, b: {0: a, 1: b}, TypeError, "grads must be a sequence"),
        (lambda a, b: np.ones((2, 2)), TypeError, "grads must be a sequence"),
        (lambda a, b: [np.ones(2), np.ones(1)], ValueError, r"grads\[1\] has shape \(1,\)"),
        (
            lambda a, b: [np.ones(2), np.ones(2, complex)],
            TypeError,
            r"grads\[1\] has dtype complex",
        ),
        (lambda a, b: [np.ones(2), b], ValueError, r"grads\[1\] overlaps params\[1\]"),
        (lambda a, b: [np.ones(4)[::2], a[::-1]], ValueError, r"grads\[1\] overlaps params\[0\]"),
    ],
)
def test_a_bad_gradient_is_refused_even_after_good_ones(make, spoil, error, message):
    params = [np.ones(2), np.ones(2, "float32")]
    optimizer = make(params)
    optimizer.step([np.ones(2), np.ones(2, "float32")])
    before = snapshot(optimizer, *params)
    with pytest.raises(error, match=message):
        optimizer.step(spoil(*params))
    np.testing.assert_equal(snapshot(optimizer, *params), before)


@only("cuda-forwards", "cuda-card")
def test_host_gradients_are_refused_even_after_device_ones_of_their_layout(backend):
    params, grads = ([backend.array([1.0], "float32") for _ in range(2)] for _ in range(2))
    optimizer = fastopt.AdamW(params)
    optimizer.step(grads)
    with pytest.raises(ValueError, match=r"grads\[0\] is on the host"):
        optimizer.step(list(map(backend.host, grads)))


def test_a_gradient_whose_layout_changes_between_steps_is_still_read_rightly():
    x = np.zeros((3, 3))
    optimizer = fastopt.SGD(x, lr=1.0)
    values = np.arange(9.0).reshape(3, 3)
    unaligned = np.zeros(73, "uint8")[1:].view(float).reshape(3, 3)
    unaligned[...] = values
    forms = [
        values,
        np.asfortranarray(values),
        values,
        unaligned,
        values.astype(">f8"),
        values.astype(int),
    ]
    for grad in forms * 2:
        optimizer.step(grad)
    np.testing.assert_array_equal(x, -12 * values)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: fastopt.Adam([]), ValueError, "params is empty"),
        (lambda x: fastopt.Adam([x, x[1:]]), ValueError, r"params\[1\] overlaps params\[0\]"),
        (lambda x: fastopt.Adam({"w": [1.0]}), TypeError, r"params\['w'\] is written in place"),
        (lambda x: fastopt.Adam(x, eps=1e60), ValueError, "overflows float32"),
        (lambda x: fastopt.Adam(x, max_grad_norm=0), ValueError, "max_grad_norm"),
        (lambda x: fastopt.Adam({"w": x}).step({"v": x}), ValueError, r"missing \['w'\]"),
        (lambda x: fastopt.SGD(x, lr=lambda step: -1).step([1, 1]), ValueError, r"lr\(1\) must"),
    ],
)
def test_bad_arguments_are_refused(build, error, message):
    with pytest.raises(error, match=message):
        build(np.ones(2, "float32"))


def test_a_tensor_is_followed_when_its_memory_moves():
    torch = need("torch")
    param = torch.nn.Parameter(torch.zeros(2, 2))
    optimizer = fastopt.SGD([param], lr=1.0)
    grad = torch.tensor([[0.0, 1.0], [0.0, 0.0]])
    optimizer.step([grad])
    param.data = param.data.clone()
    optimizer.step([grad])
    param.share_memory_()
    optimizer.step([grad])
    param.data = param.data.T
    version = param._version
    optimizer.step([grad])
    assert param.tolist() == [[0, -1], [-3, 0]]
    assert param._version > version


@every_class
def test_a_deep_copy_steps_its_own_arrays(make):
    x = np.ones(3)
    optimizer = make(x)
    optimizer.step([1, 2, 3])
    twin_x, twin = copy.deepcopy((x, optimizer))
    twin.step([3, 2, 1])
    assert (twin_x != x).all()
    optimizer.step([3, 2, 1])
    np.testing.assert_array_equal(twin_x, x)
    assert repr(twin).startswith(f"{make.__name__}(<1 array")
