"""What every function accepts and refuses, tried on each function that writes element-wise."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastopt
from tests.support.backends import only
from tests.support.layouts import OnlyDLPack, read_only
from tests.support.optional import need

# Each takes an array to write, an input, and two more arrays that it may write.
OPERATIONS = {
    "adam_moments": lambda x, g, a, b: fastopt.adam_moments(g, x, a),
    "adam_step": lambda x, g, a, b: fastopt.adam_step(x, g, a, b, step=1),
    "sgd_step": lambda x, g, a, b: fastopt.sgd_step(x, g, a, lr=0.1, momentum=0.9),
    "adagrad_step": lambda x, g, a, b: fastopt.adagrad_step(x, g, a, lr=0.1),
    "rmsprop_step": lambda x, g, a, b: fastopt.rmsprop_step(x, g, a, lr=0.1),
    "lion_step": lambda x, g, a, b: fastopt.lion_step(x, g, a, lr=0.1),
}
every_operation = pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)


def ones(count, size=4):
    return [np.ones(size) for _ in range(count)]


def expected_of(operation):
    x, a, b = ones(3)
    operation(x, np.arange(4.0), a, b)
    return x


@every_operation
@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: [1.0] * 4, TypeError, "must be an array; got list"),
        (lambda: np.float64(1), TypeError, "must be an array; got float64"),
        (lambda: np.ones(4, int), TypeError, "dtype int64; it must be .*float32 or float64"),
        (lambda: np.ones(4, "float16"), TypeError, "dtype float16"),
        (lambda: np.ones(4, complex), TypeError, "dtype complex128"),
        (lambda: np.ones(4, ">f8"), TypeError, "dtype >f8"),
        (lambda: np.ones(4, "float32"), TypeError, "must have dtype float64, as .* has"),
        (lambda: np.ones((4, 1)), ValueError, r"shape \(4, 1\); it must have shape \(4,\)"),
        (lambda: read_only(np.ones(4)), ValueError, "is read-only"),
        (lambda: np.lib.stride_tricks.as_strided(np.ones(1), (4,), (0,)), ValueError, "broadcast"),
        (
            lambda: np.lib.stride_tricks.as_strided(np.ones(4), (4,), (4,)),
            ValueError,
            "overlapping",
        ),
        (lambda: np.ma.ones(4), TypeError, "masked array"),
        (lambda: need("jax.numpy").ones(4), TypeError, "JAX array"),
        (lambda: need("torch").ones(4).bfloat16(), TypeError, "bfloat16"),
        (lambda: need("torch").ones(1, dtype=float).expand(4), ValueError, "broadcast"),
        (lambda: need("torch").ones(4, device="meta"), TypeError, "on device meta"),
    ],
)
def test_an_unfit_output_is_refused_before_the_first_write(operation, make, error, message):
    x, g, b = ones(3)
    with pytest.raises(error, match=message):
        operation(x, g, make(), b)
    assert (x == 1).all()


@every_operation
@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: 1.0, ValueError, r"grad has shape \(\)"),
        (lambda: np.ones(1), ValueError, r"grad has shape \(1,\)"),
        (lambda: np.ones(4, complex), TypeError, "grad has dtype complex128"),
        (lambda: [1j] * 4, TypeError, "grad .* got complex numbers"),
        (lambda: ["1"] * 4, TypeError, "grad must be an array of real numbers"),
        (lambda: None, TypeError, "grad .* got NoneType"),
        (lambda: [[1], [1, 2]], TypeError, "grad cannot be read"),
        (lambda: np.ma.ones(4), TypeError, "grad is a masked array"),
        (lambda: need("torch").ones(4).to_sparse(), TypeError, "grad is a sparse tensor"),
        (lambda: need("torch").ones(4).cfloat(), TypeError, "grad has dtype torch.complex64"),
    ],
)
def test_an_unfit_input_is_refused(operation, make, error, message):
    x, a, b = ones(3)
    with pytest.raises(error, match=message):
        operation(x, make(), a, b)
    assert (x == 1).all()


@every_operation
@pytest.mark.parametrize(
    "make",
    [
        lambda: [0, 1, 2, 3],
        lambda: np.arange(4, dtype="uint8"),
        lambda: np.arange(4, dtype="float32"),
        lambda: np.arange(4, dtype=">f8"),
        lambda: np.arange(3.0, -1, -1)[::-1],
        lambda: np.frombuffer(b"\0" + np.arange(4.0).tobytes(), offset=1),
        lambda: OnlyDLPack(np.arange(4.0)),
        lambda: need("jax.numpy").arange(4.0),
        lambda: need("torch").arange(4.0, requires_grad=True),
        lambda: need("torch").arange(4).bfloat16(),
        lambda: (-1j * need("torch").arange(4.0)).conj().imag,
    ],
)
def test_an_input_is_converted(operation, make):
    x, a, b = ones(3)
    operation(x, make(), a, b)
    np.testing.assert_array_equal(x, expected_of(operation))


@every_operation
@pytest.mark.parametrize("kind", ["memmap", "unaligned", "dlpack", "torch"])
def test_the_result_lands_in_the_callers_memory(operation, kind, tmp_path):
    if kind == "memmap":
        x = np.memmap(tmp_path / "x", float, "w+", shape=4)
    else:
        x = np.zeros(33, "uint8")[1:].view(float) if kind == "unaligned" else np.zeros(4)
    x[:] = 1
    wrap = {"dlpack": OnlyDLPack, "torch": lambda x: need("torch").from_numpy(x)}
    operation(wrap.get(kind, lambda x: x)(x), np.arange(4.0), *ones(2))
    np.testing.assert_array_equal(x, expected_of(operation))


@every_operation
def test_one_array_in_two_roles_is_refused(operation):
    x, g, b = ones(3)
    for arguments in [(x, g, x, b), (x, x, g, b)]:
        with pytest.raises(ValueError, match="overlaps"):
            operation(*arguments)


@only("cpu", "cuda-generic", "cuda-card")
@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(1, 3), st.booleans()), min_size=3, max_size=3)
)
def test_views_of_one_buffer_are_refused_exactly_when_they_share_an_element(backend, cuts):
    def views(buffer):
        return [buffer[start::stride][:3][:: -1 if back else 1] for start, stride, back in cuts]

    buffer = backend.array(np.ones(20))
    x, g, z = views(buffer)
    if len(np.unique(views(np.arange(20)))) == 9:
        fastopt.sgd_step(x, g, z, lr=1.0, momentum=0.5)
        assert backend.host(x).tolist() == [-0.5] * 3
    else:
        with pytest.raises(ValueError, match="overlaps"):
            fastopt.sgd_step(x, g, z, lr=1.0, momentum=0.5)


def test_blocks_of_one_array_are_refused_exactly_when_they_share_an_element():
    rng, refusals = np.random.default_rng(0), 0

    def cut(length):
        start = rng.integers(length)
        return slice(start, start + rng.integers(1, 4), rng.integers(1, 3))

    for _ in range(400):
        shapes = [(6, 5, 8), (6, 40), (30, 8), (16, 15)]
        chosen = [shapes[i] for i in rng.choice(4, 5, p=[0.7, 0.1, 0.1, 0.1])]
        cuts = [
            (shape, (slice(None), *map(cut, shape[1:]))[:: rng.choice([1, 1, 1, -1])])
            for shape in chosen
        ]
        numbers = np.arange(240.0)
        views = [numbers.reshape(shape)[index][:: rng.choice([1, -1])] for shape, index in cuts]
        views = views[: rng.integers(2, 6)]
        elements = np.concatenate([view.ravel() for view in views])
        if len(np.unique(elements)) == len(elements):
            assert fastopt.clip_by_global_norm(views, np.inf) == pytest.approx(
                np.hypot.reduce(elements)
            )
        else:
            refusals += 1
            with pytest.raises(ValueError, match="overlaps"):
                fastopt.clip_by_global_norm(views, np.inf)
    assert 40 < refusals < 360


@pytest.mark.parametrize("shape", [(3, 400), (3, 2, 400)])
def test_columns_of_one_array_are_not_compared_pair_by_pair(monkeypatch, shape):
    compared, shares_memory = [], np.shares_memory
    monkeypatch.setattr(np, "shares_memory", lambda *two: compared.append(1) or shares_memory(*two))
    columns = list(np.ones(shape).T)
    fastopt.SGD(columns[::2], lr=1.0).step(columns[1::2])
    assert [column.sum() for column in columns] == [0, columns[0].size] * 200
    assert len(compared) < len(columns)


def test_interleaved_and_adjacent_views_are_accepted(backend):
    for x, g in (backend.array(np.ones((2, 3))), backend.array(np.ones((3, 2))).T):
        fastopt.sgd_step(x, g, lr=1.0)
        assert (backend.host(x).tolist(), backend.host(g).tolist()) == ([0] * 3, [1] * 3)


@every_operation
def test_mixed_devices_are_refused_naming_both(cuda_backend, operation):
    x, a, b = map(cuda_backend.array, ones(3))
    with pytest.raises(ValueError, match=r"grad is on the host, but \w+ is on cuda:0"):
        operation(x, np.ones(4), a, b)


@every_operation
def test_autograd_notices_a_written_tensor_but_not_a_refused_call(operation):
    x = need("torch").ones(4, dtype=float, requires_grad=True)
    loss = (x * x).sum()
    with pytest.raises(ValueError, match="shape"):
        operation(x, np.ones(3), *ones(2))
    loss.backward(retain_graph=True)
    operation(x, *ones(3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_use_backend_nests_and_refuses_other_names():
    from fastopt._backend import backend_for

    with fastopt.use_backend("generic"):
        with fastopt.use_backend("auto"):
            assert backend_for(on_device=False) == "cpu"
        assert backend_for(on_device=False) == "generic"
    assert backend_for(on_device=False) == "cpu"
    with pytest.raises(ValueError, match="must be one of"), fastopt.use_backend("metal"):
        pass


def test_a_mask_is_not_lost_inside_a_list():
    with pytest.raises(TypeError, match="a row of samples is a masked array"):
        fastopt.gradient_stats([np.ones(2), np.ma.array([1.0, 99.0], mask=[False, True])])
