"""Steps, norms and clipping on bfloat16 and float16 arrays."""

import pickle

import numpy as np
import pytest

import fastopt
from fastopt_kernels.arrays import namespace
from tests.first_order.rules import every_setting
from tests.support.backends import activated, only
from tests.support.optional import need
from tests.support.scripts import run_script
from tests.support.sixteen_bit import bits, dtype_named, floats, stored

both_types = pytest.mark.parametrize("name", ["bfloat16", "float16"])
one_of_each_kind = only("generic", "cpu", "cuda-generic", "cuda-forwards", "cuda-card")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def rounded(backend, values, name, step=1):
    """float32 values as a step stores them, which adds them to zero."""
    x, grad = stored(backend, np.zeros_like(values), name), backend.array(values, "float32")
    fastopt.sgd_step(x, grad, lr=1.0, maximize=True, step=step)
    return x


def neighbours(values, name):
    """The numbers of this dtype just below and just above each value, which may be itself."""
    with np.errstate(all="ignore"):
        every = np.arange(1 << 16, dtype="uint16").view(dtype_named(name)).astype("float64")
    every = np.unique(every[~np.isnan(every)])
    return every[every.searchsorted(values, "right") - 1], every[every.searchsorted(values)]


@one_of_each_kind
@both_types
def test_every_value_is_read_exactly_and_survives_a_step_of_zero(backend, name):
    every = np.arange(1 << 16, dtype="uint16").view(dtype_named(name))
    x = backend.array(every.view("uint16")).view(every.dtype)
    expected, read = floats(backend, x), backend.xp.zeros(every.size, "float32")
    if backend.variant == "cuda-generic":  # CuPy flushes float32's subnormals.
        expected[abs(expected) < np.finfo("float32").smallest_normal] = 0
    fastopt.sgd_step(read, x, lr=1.0, maximize=True)
    np.testing.assert_array_equal(backend.host(read), expected)
    fastopt.sgd_step(x, backend.xp.zeros_like(read), lr=1.0, step=1)
    np.testing.assert_array_equal(floats(backend, x), expected)


@one_of_each_kind
@both_types
def test_a_value_goes_to_a_neighbour_with_probability_by_distance(backend, name):
    # The small ones are subnormal in float16, and the smallest is below them all.
    values = np.float32([1.001, -1.9999, 0.3, 1234.5, -6.1e-5, 3.3e-6, -1e-7, 1e-8]).astype(float)
    draws = 4001
    found = floats(backend, rounded(backend, np.tile(values, (draws, 1)), name))
    below, above = neighbours(values, name)
    assert ((found == below) | (found == above)).all()
    chance = (values - below) / (above - below)
    spread = np.sqrt(chance * (1 - chance) / draws)
    assert (abs((found == above).mean(axis=0) - chance) < 4.5 * spread).all()


@one_of_each_kind
@both_types
def test_nothing_within_the_range_rounds_to_infinity_and_nan_stays_nan(backend, name):
    largest = float(need("ml_dtypes").finfo(dtype_named(name)).max)
    beyond = {"bfloat16": np.finfo("float32").max, "float16": 65535.9}[name]
    overflowing = {"bfloat16": np.inf, "float16": 65536}[name]
    loud_nans = np.uint32([0x7FFFFFFF, 0xFFFFFFFF]).view("float32")
    values = np.float32([beyond, -beyond, np.inf, -np.inf, overflowing, np.nan, *loud_nans])
    found = floats(backend, rounded(backend, np.tile(values, (41, 1)), name))
    expected = [largest, -largest, np.inf, -np.inf, np.inf, np.nan, np.nan, np.nan]
    np.testing.assert_array_equal(found, np.tile(expected, (41, 1)))


@only("generic")
@every_setting
def test_each_rule_stores_a_neighbour_of_its_float32_result(backend, setting):
    starts = [normal(300), *(abs(normal(300, seed=i + 1)) for i in range(setting.moment_count))]
    narrow = [stored(backend, start, "bfloat16") for start in starts]
    if setting.keywords.get("centered"):  # Its moments cannot be 16-bit.
        narrow[1:] = [array.astype("float32") for array in narrow[1:]]
    wide, grad = [array.astype("float32") for array in narrow], stored(backend, normal(300), "f2")
    for param, *moments in (narrow, wide):
        setting.step(param, grad, moments, step=3)
    for found, exact in zip(narrow, wide, strict=True):
        below, above = neighbours(exact, "bfloat16") if found.itemsize == 2 else (exact, exact)
        assert ((floats(backend, found) == below) | (floats(backend, found) == above)).all()


@only("cpu")
def test_adam_moves_weights_and_moments_that_rounding_to_nearest_would_freeze(backend):
    def run(name):
        x = stored(backend, np.ones(4096), name)
        optimizer = fastopt.Adam(x, lr=1e-4)
        for value, steps in ((1.0, 1000), (0.125, 2000)):
            grad = stored(backend, np.full(x.size, value), name)
            for _ in range(steps):
                optimizer.step(grad)
        v = optimizer.state_dict()["params"][0]["exp_avg_sq"]
        return 1 - floats(backend, x).mean(), floats(backend, v).mean()

    np.testing.assert_allclose(run("bfloat16"), run("float32"), rtol=0.015)


@only("generic")
def test_centered_rmsprop_keeps_its_variance_under_bfloat16_weights(backend):
    """With bfloat16 moments, v - m² vanishes by chance, and some weights leap by 1e4."""

    def run(name):
        x = stored(backend, np.zeros(1000), name)
        optimizer = fastopt.RMSprop(x, lr=1e-4, centered=True)
        for step in range(500):
            optimizer.step(stored(backend, 1 + 0.1 * normal(x.size, seed=step), "bfloat16"))
        return floats(backend, x)

    np.testing.assert_allclose(run("bfloat16"), run("float32"), rtol=0.2)


@only("generic")
def test_centered_rmsprop_has_float32_moments_in_pytorch_too(backend):
    torch = need("torch")
    from fastopt.interop.torch import RMSprop

    x = torch.ones(3, dtype=torch.bfloat16)
    x.grad = torch.ones_like(x)
    theirs, loaded, switched = torch.optim.RMSprop([x], centered=True), RMSprop([x]), RMSprop([x])
    theirs.step(), switched.step()
    loaded.load_state_dict(theirs.state_dict())
    switched.param_groups[0]["centered"] = True
    for optimizer in (RMSprop([x], centered=True), loaded, switched):
        optimizer.step()
        state = optimizer.state[x]
        assert state["square_avg"].dtype == state["grad_avg"].dtype == torch.float32


def trained(backend, name, grad_name, moment_dtype, layout=lambda array: array, **keywords):
    """The bits of some parameters after three steps."""
    shapes = [(3, 5, 600), (), (0,), (7, 9)]
    params = [layout(stored(backend, normal(*shape), name)) for shape in shapes]
    optimizer = fastopt.AdamW(params, lr=0.01, moment_dtype=moment_dtype, **keywords)
    for step in range(3):
        optimizer.step([stored(backend, normal(*s, seed=step + 1), grad_name) for s in shapes])
    return np.concatenate([bits(backend, param).ravel() for param in params])


def in_fortran_order(array):
    return array.T.copy().T


def with_gaps(array):
    return namespace(array).stack([array, array], axis=-1)[..., 0]


MIXTURES = [
    ("bfloat16", "bfloat16", None),
    ("float32", "float32", "bfloat16"),
    ("float16", "float16", None),
    ("float64", "bfloat16", None),
]


@only("cpu", "cuda-generic", "cuda-forwards", "cuda-card")
@pytest.mark.parametrize("mixture", MIXTURES, ids=str)
def test_every_back_end_gives_the_same_bits(backend, mixture):
    found = trained(backend, *mixture)
    with activated("generic") as generic:
        expected = trained(generic, *mixture)
    if backend.name == "cuda":  # A GPU fuses multiplications and additions.
        assert found.itemsize > 2 or (found == expected).mean() > 0.99
        as_floats = [each.view(dtype_named(mixture[0])).astype(float) for each in (found, expected)]
        np.testing.assert_allclose(*as_floats, rtol=2**-7 if found.itemsize == 2 else 0, atol=2e-4)
    else:
        np.testing.assert_array_equal(found, expected)


@only("generic", "cpu", "cuda-forwards", "cuda-card")
@pytest.mark.parametrize("layout", [in_fortran_order, with_gaps])
@pytest.mark.parametrize("mixture", MIXTURES[:2], ids=str)
def test_every_layout_gives_the_same_bits(backend, mixture, layout):
    expected = trained(backend, *mixture)
    np.testing.assert_array_equal(trained(backend, *mixture, layout), expected)


@only("cpu")
def test_any_thread_count_and_alignment_gives_the_same_bits(backend):
    numba, size = need("numba"), 600_011

    def run(threads, offset):
        x, grad = (stored(backend, normal(size + 9, seed=i), "bfloat16") for i in range(2))
        x[offset : offset + size] = x[:size].copy()
        before = numba.get_num_threads()
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        try:
            fastopt.Adam(x[offset : offset + size]).step(grad[:size])
        finally:
            numba.set_num_threads(before)
        return bits(backend, x)[offset : offset + size]

    np.testing.assert_array_equal(run(1, 0), run(4, 9))


@only("cpu")
@pytest.mark.parametrize("name", ["bfloat16", "float32"])
def test_every_size_and_offset_steps_its_own_elements_and_no_others(backend, name):
    def run(size, offset):
        arrays = [stored(backend, abs(normal(size + 70, seed=i)), name) for i in range(4)]
        fastopt.adam_step(*(array[offset : offset + size] for array in arrays), step=2, lr=0.01)
        return [bits(backend, array) for array in arrays]

    for size, offset in [(size, 1) for size in range(67)] + [(2049, start) for start in range(33)]:
        found = run(size, offset)
        with activated("generic"):
            np.testing.assert_array_equal(found, run(size, offset))


@only("cpu")
def test_the_seed_the_step_and_the_tensor_each_change_the_bits(backend):
    def run(seed):
        params = [stored(backend, np.ones(500), "bfloat16") for _ in range(2)]
        fastopt.Adam(params, seed=seed).step([np.ones_like(params[0])] * 2)
        return [bits(backend, param) for param in params]

    def by_function(step):
        x, m, v, grad = (stored(backend, np.full(500, start), "bfloat16") for start in (1, 0, 0, 1))
        fastopt.adam_step(x, grad, m, v, step=step, seed=2**64 - 1)
        return bits(backend, m), bits(backend, x)

    first, second = run(2**64 - 1)
    np.testing.assert_array_equal(first, by_function(1)[1])
    assert (first != second).any() and (first != run(0)[0]).any()
    assert (by_function(1)[0] != by_function(2)[0]).any()


@one_of_each_kind
@pytest.mark.parametrize("mixture", MIXTURES[:3], ids=str)
def test_a_run_resumes_from_a_file_to_the_same_bits(backend, mixture, tmp_path):
    name, grad_name, moment_dtype = mixture
    grads = {key: stored(backend, normal(20_000, seed=1), grad_name) for key in "ab"}
    params = {key: stored(backend, normal(20_000), name) for key in "ab"}
    optimizer = fastopt.AdamW(params, moment_dtype=moment_dtype, seed=7)
    optimizer.step(grads)
    fastopt.save_state(path := tmp_path / "run", {"x": params, "run": optimizer.state_dict()})
    optimizer.step(grads)

    saved = fastopt.load_state(path)
    width = 4 if name == "float16" else 2
    assert saved["x"]["a"].dtype == dtype_named(name)
    assert saved["run"]["params"]["a"]["exp_avg"].itemsize == width
    assert path.stat().st_size < 40_000 * (params["a"].itemsize + 2 * width) + 4000
    reordered = {key: stored(backend, saved["x"][key], name) for key in "ba"}
    resumed = fastopt.AdamW(reordered)
    resumed.load_state_dict(saved["run"])
    resumed.step(grads)
    for key in "ab":
        np.testing.assert_array_equal(bits(backend, reordered[key]), bits(backend, params[key]))


@only("cpu")
def test_a_pickled_optimizer_goes_on_to_the_same_bits(backend):
    x, grad = (stored(backend, normal(100, seed=seed), "bfloat16") for seed in range(2))
    optimizer = fastopt.Adam(x, seed=3)
    optimizer.step(grad)
    copy_of_x, copy = pickle.loads(pickle.dumps((x, optimizer)))
    optimizer.step(grad), copy.step(grad)
    np.testing.assert_array_equal(bits(backend, copy_of_x), bits(backend, x))


@only("generic")
@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
@pytest.mark.parametrize("layout", [np.asarray, with_gaps])
def test_gradients_may_differ_and_change_in_dtype(backend, layout, max_grad_norm):
    names = ["bfloat16", "float16", "float32", "float64"]
    mixed, plain = ([layout(np.ones((100, 90), "float32")) for _ in names] for _ in range(2))
    optimizers = [fastopt.Adam(each, max_grad_norm=max_grad_norm) for each in (mixed, plain)]
    for step in (0, 0, 1, 2, 2):
        grads = [stored(backend, normal(100, 90, seed=step), n) for n in np.roll(names, step)]
        grads[1] = in_fortran_order(grads[1])
        optimizers[0].step(grads)
        optimizers[1].step([grad.astype("float32") for grad in grads])
    np.testing.assert_allclose(mixed, plain, rtol=1e-6)


@only("generic")
def test_a_wider_gradient_is_not_narrowed_and_an_overlapping_one_is_refused(backend):
    memory = np.zeros(64, "float32")
    x = memory.view(dtype_named("bfloat16"))[64:]
    optimizer = fastopt.SGD(x, lr=1.0, maximize=True, skip_nonfinite=True)
    assert optimizer.step(np.full(64, 1.001, "float32")).grad_norm == pytest.approx(8.008)
    with pytest.raises(ValueError, match="grads overlaps params"):
        optimizer.step(memory)


@only("generic")
def test_yellowfin_takes_narrow_gradients_but_no_narrow_parameters(backend):
    grad, results = stored(backend, normal(50), "bfloat16"), []
    for each in (grad, grad.astype("float32")):
        results.append(np.ones(50, "float32"))
        fastopt.YellowFin(results[-1]).step(each)
    np.testing.assert_array_equal(*results)
    with pytest.raises(TypeError, match="params has dtype bfloat16; YellowFin needs"):
        fastopt.YellowFin(grad)


@one_of_each_kind
@both_types
def test_the_norm_is_exact_and_clipping_rounds_to_the_nearest(backend, name):
    values = normal(50, 90) * np.geomspace(1e-7, 1e4, 90)
    arrays = [stored(backend, values, name), stored(backend, -np.zeros(9), name)]
    arrays.append(stored(backend, values, name)[:, ::2])
    before = [floats(backend, array) for array in arrays]
    norm = np.sqrt(sum((array**2).sum() for array in before))
    assert fastopt.global_norm(arrays) == pytest.approx(norm, rel=1e-13)
    fastopt.clip_by_global_norm(arrays, 0.75 * fastopt.global_norm(arrays))  # With many ties.
    for array, old in zip(arrays, before, strict=True):
        expected = stored(backend, 0.75 * old, name)
        np.testing.assert_array_equal(bits(backend, array), bits(backend, expected))


@only("generic")
@both_types
def test_tensors_step_as_arrays_do(backend, name):
    torch = need("torch")
    x, grad = (stored(backend, normal(4, 40, 3, 3, seed=seed), name) for seed in range(2))
    tensor, tensor_grad = (
        torch.tensor(each.astype("float32"), dtype=getattr(torch, name)) for each in (x, grad)
    )
    tensor = tensor.contiguous(memory_format=torch.channels_last)
    optimizer = fastopt.Adam(tensor, moment_dtype=torch.bfloat16)
    optimizer.step(tensor_grad)
    fastopt.Adam(x, moment_dtype=dtype_named("bfloat16")).step(grad)
    np.testing.assert_array_equal(tensor.float(), floats(backend, x))
    assert optimizer.state_dict()["params"][0]["exp_avg"].dtype == torch.bfloat16
    assert fastopt.global_norm(tensor_grad) == fastopt.global_norm(grad)


WITHOUT_ML_DTYPES = """
import sys, tempfile
sys.modules["ml_dtypes"] = None
import fastopt, numpy as np

with fastopt.use_backend("generic"), tempfile.TemporaryDirectory() as folder:
    x, y = np.ones((2, 50), "float32")
    first, second = fastopt.Adam(x, moment_dtype="bfloat16"), fastopt.Adam(y)
    first.step(np.linspace(-1, 1, 50))
    fastopt.save_state(folder + "/run", first.state_dict())
    y[:] = x
    second.load_state_dict(fastopt.load_state(folder + "/run"))
    first.step(np.ones(50)), second.step(np.ones(50))
print((x == y).all(), second.state_dict()["params"][0]["exp_avg"].itemsize)
"""


def test_bfloat16_moments_need_no_other_package():
    assert run_script(WITHOUT_ML_DTYPES) == "True 2"


@only("generic")
def test_a_huge_gradient_and_numpys_error_settings_do_no_harm(backend):
    x = stored(backend, np.ones(3), "bfloat16")
    with np.errstate(all="raise"):
        optimizer = fastopt.Adam(x, lr=0.25)
        for _ in range(2):
            optimizer.step(stored(backend, [1e30, -3e38, 1e-40], "bfloat16"))
    np.testing.assert_allclose(floats(backend, x), [0.5, 1.5, 1], atol=0.02)


def test_adagrads_start_is_the_nearest_bfloat16():
    optimizer = fastopt.Adagrad(
        np.ones(1, "f4"), initial_accumulator_value=0.1, moment_dtype="bfloat16"
    )
    assert optimizer.state_dict()["params"][0]["sum"] == dtype_named("bfloat16").type(0.1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda h, f: fastopt.sgd_step(h, f, lr=1), ValueError, "16-bit arrays need step"),
        (lambda h, f: fastopt.sgd_step(h, f, lr=1, step=1, seed=-1), ValueError, "seed must be"),
        (lambda h, f: fastopt.Adam(h, seed=2**64), ValueError, "seed must be below"),
        (lambda h, f: fastopt.Adam(h, seed=0.5), TypeError, "seed must be an integer"),
        (lambda h, f: fastopt.Adam(h, moment_dtype=h.dtype), ValueError, "range is too small"),
        (lambda h, f: fastopt.Adam(h, moment_dtype="int8"), ValueError, "moment_dtype must be"),
        (lambda h, f: fastopt.SGD(np.ones(2), moment_dtype="bfloat16"), TypeError, "is float64"),
        (
            lambda h, f: fastopt.adam_step(f, [1, 1], f.copy(), h, step=1),
            TypeError,
            "exp_avg_sq has dtype float16",
        ),
        (lambda h, f: fastopt.adam_moments([1, 1], f, h, step=1), TypeError, "has dtype float16"),
        (
            lambda h, f: fastopt.adagrad_step(h, f, np.ones(2), lr=1, step=1),
            TypeError,
            "grad_sq_sum has dtype float64",
        ),
        (
            lambda h, f: fastopt.RMSprop(f, centered=True, moment_dtype="bfloat16"),
            ValueError,
            "too coarse for the variance that comes from square_avg and grad_avg",
        ),
        (
            lambda h, f: fastopt.rmsprop_step(f, [1, 1], f.copy(), grad_avg=h, lr=1, step=1),
            TypeError,
            "grad_avg has dtype float16, which is too coarse",
        ),
        (lambda h, f: fastopt.Adam(h.view("uint16")), TypeError, "params has dtype uint16"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(call, error, message):
    half, single = np.ones(2, "float16"), np.ones(2, "float32")
    with pytest.raises(error, match=message):
        call(half, single)
    assert (half == 1).all() and (single == 1).all()
