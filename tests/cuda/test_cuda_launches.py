"""What the public calls cost a card, and the shapes at which the kernels change their plan."""

from statistics import variance

import numpy as np
import pytest

import fastopt
from fastopt_kernels.interface.norms import NORMS
from fastopt_kernels.interface.statistics import STATISTICS
from tests.support.backends import EMULATED, only
from tests.support.optional import need

runtime = need("fastopt_kernels.cuda.runtime")
statistics = need("fastopt_kernels.cuda.statistics")
tiles = need("fastopt_kernels.cuda.tiles")
norms = need("fastopt_kernels.cuda.norms")

SIZES = [4095, 0, 4096, 1, 0, 0, 4097, 3, 9000, 0]  # Around the edges of tiles.


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


@only(*EMULATED)
def test_an_adam_step_is_one_launch_and_nothing_else(backend):
    x, g, m, v = (backend.array(abs(normal(70, 70, seed=seed))) for seed in range(4))
    with backend.expect(launches=1, waits=0, uploads=0, operations=0):
        fastopt.adam_step(x, g, m, v, step=1)


@only(*EMULATED)
def test_an_empty_step_launches_nothing(backend):
    arrays = [backend.array([], "float32") for _ in range(4)]
    with backend.expect(launches=0):
        fastopt.adam_step(*arrays, step=1)


@pytest.mark.parametrize("moment_dtype", [None, "bfloat16"])
def test_an_optimizer_launches_once_whatever_its_step_counts(cuda_backend, moment_dtype):
    expected = [normal(size) for size in SIZES]
    params = [cuda_backend.array(each) for each in expected]
    grads = [normal(size, seed=1) for size in SIZES]
    ours, oracle = (fastopt.Adam(p, lr=0.1, moment_dtype=moment_dtype) for p in (params, expected))
    # Tensors fall behind by different numbers of steps, and so need other coefficients.
    for lag in (2, 1, 0):
        given = [grad if i % 3 >= lag else None for i, grad in enumerate(grads)]
        on_device = [grad if grad is None else cuda_backend.array(grad) for grad in given]
        with cuda_backend.expect(launches=1, waits=0):
            ours.step(on_device)
        with fastopt.use_backend("generic"):
            oracle.step(given)
    found, wanted = np.concatenate(list(map(cuda_backend.host, params))), np.concatenate(expected)
    # A difference in float32's last bit can tip a moment's rounding to 16 bits.
    assert np.mean(~(abs(found - wanted) <= 1e-6)) <= (1e-3 if moment_dtype else 0)


def test_the_table_is_uploaded_again_only_for_new_addresses_or_another_stream(cuda_backend):
    tiles._uploaded.cache_clear()
    params, ones, twos = (
        [cuda_backend.array([value] * size, "float32") for size in (3, 5)] for value in (0, 1, 2)
    )
    optimizer, other = fastopt.SGD(params, lr=1.0), cuda_backend.xp.cuda.Stream()
    for grads, uploads in [(ones, 1), (ones, 0), (twos, 1), (ones, 0), ([ones[0], twos[1]], 1)]:
        with cuda_backend.expect(launches=1, waits=0, uploads=uploads, operations=0):
            optimizer.step(grads)
    with other, cuda_backend.expect(uploads=1):
        optimizer.step(ones)
    assert [cuda_backend.host(param).tolist() for param in params] == [[-7] * 3, [-8] * 5]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_alignment_changes_no_bit_and_neighbours_are_left_alone(cuda_backend, dtype):
    size, results = 2 * tiles.TILE + 1028, []
    for offsets in [(0, 0, 0, 0), (1, 1, 1, 1), (0, 0, 0, 3), (1, 0, 0, 0)]:
        buffers = [cuda_backend.array(np.full(size + 8, 7), dtype) for _ in offsets]
        arrays = [buffer[i : i + size] for buffer, i in zip(buffers, offsets, strict=True)]
        for seed, array in enumerate(arrays):
            array[...] = cuda_backend.array(abs(normal(size, seed=seed)), dtype)
        fastopt.adam_step(*arrays, step=2)
        norm = fastopt.global_norm(arrays)
        fastopt.clip_by_global_norm(arrays, 1.0)
        results.append([norm, *(cuda_backend.host(array).tobytes() for array in arrays)])
        assert [np.sum(cuda_backend.host(buffer) == 7) for buffer in buffers] == [8] * 4
    assert results[1:] == results[:1] * 3


def test_clipping_waits_once(cuda_backend):
    grads = [cuda_backend.array(normal(size)) for size in SIZES]
    with cuda_backend.expect(launches=3, waits=1, operations=0):
        fastopt.clip_by_global_norm(grads, 2.0)
    assert fastopt.global_norm(grads) == pytest.approx(2.0, rel=1e-6)


def test_blocks_that_take_several_tiles_miss_none(cuda_backend, monkeypatch):
    monkeypatch.setattr(norms, "MOST_PARTIALS", 2)
    pairs = [[normal(size, seed=seed).round() for size in SIZES] for seed in (0, 1)]
    on_device = [[cuda_backend.array(each) for each in role] for role in pairs]
    expected = NORMS.on("generic").measure(*pairs)
    np.testing.assert_allclose(cuda_backend.host(norms.measure(*on_device)), expected, rtol=1e-14)
    assert float(norms.global_norm(on_device[0])) == pytest.approx(expected[0], rel=1e-14)


@pytest.mark.parametrize(
    "most_blocks", [statistics.MOST_PARTIALS, 3], ids=["full grid", "blocks loop"]
)
@pytest.mark.parametrize(
    ("shape", "launches"),
    [
        ((1, 1), 3),
        ((3, 0), 2),
        ((17, 16), 3),
        ((300, 17), 3),
        ((2, 129), 2),
        ((33, 256), 2),
        ((17, 1025), 3),
        ((70, 257), 4),
        ((4000, 3), 3),
        ((2**14 + 1, 2), 5),
    ],
)
def test_statistics_of_every_shape(cuda_backend, monkeypatch, shape, launches, most_blocks):
    monkeypatch.setattr(statistics, "MOST_PARTIALS", most_blocks)
    samples = normal(*shape) + np.float32(1000)
    on_device = cuda_backend.array(samples)
    counts = {"launches": launches} if most_blocks > 3 else {}
    with cuda_backend.expect(waits=1, uploads=0, operations=0, **counts):
        stats = fastopt.gradient_stats(on_device)
    mean, variances, summary = STATISTICS.on("generic").gradient_stats(samples)
    np.testing.assert_allclose(cuda_backend.host(stats.mean), mean, rtol=2e-7)
    np.testing.assert_allclose(cuda_backend.host(stats.variance), variances, rtol=2e-7)
    np.testing.assert_allclose(stats[2:], summary, rtol=1e-10)


def test_statistics_keep_their_accuracy_when_a_tile_starts_with_an_outlier(cuda_backend):
    samples = np.random.default_rng(0).standard_normal((40, 300)) + 1e6
    samples[16] += 1e5
    samples[:, 0], samples[:, 1] = 0.1, np.where(np.arange(40) % 16, 0, 3e154)
    stats = fastopt.gradient_stats(cuda_backend.array(samples))
    expected = [variance(column) for column in samples.T.tolist()]  # In exact arithmetic
    bound = 16 * 16 * np.finfo(float).eps  # The roundings of a tile's sum, and the pivot's 4 bits
    np.testing.assert_allclose(cuda_backend.host(stats.variance), expected, rtol=bound)


@pytest.mark.parametrize("rows", [5, 40])
def test_a_variance_beyond_the_range_is_infinite_and_one_below_it_is_not_negative(
    cuda_backend, rows
):
    samples = np.random.default_rng(0).standard_normal((rows, 300)) * 1e200
    samples[:, 1:] = np.outer(np.arange(rows) % 16 > 0, np.geomspace(1e-163, 1e-159, 299))
    variances = cuda_backend.host(fastopt.gradient_stats(cuda_backend.array(samples)).variance)
    assert variances[0] == fastopt.gradient_stats(samples).variance[0] == np.inf
    assert variances.min() >= 0


def test_a_reversed_axis_of_length_one_is_still_contiguous(cuda_backend):
    samples = cuda_backend.array([[3.0, 4.0]], "float32")[::-1]
    assert cuda_backend.host(fastopt.gradient_stats(samples).mean).tolist() == [3.0, 4.0]
    H = cuda_backend.array([[1.0]])[::-1, ::-1]
    assert fastopt.bfgs_update(H, cuda_backend.array([3.0])[::-1], [2.0])
    assert cuda_backend.host(H)[0, 0] == pytest.approx(1.5, rel=1e-15)


def test_launches_go_to_the_current_stream(cuda_backend):
    stream = cuda_backend.xp.cuda.Stream(non_blocking=True)
    with stream, cuda_backend.expect(streams={stream.ptr}):
        assert fastopt.global_norm(cuda_backend.array([3.0, 4.0])) == 5
    with cuda_backend.expect(streams={0}):
        assert fastopt.global_norm(cuda_backend.array([3.0, 4.0])) == 5


@only("cuda-forwards", "cuda-card")
def test_a_kernel_compiled_earlier_is_loaded_from_disk(backend, monkeypatch):
    values = backend.array([3.0, 4.0])
    fastopt.global_norm(values)
    fresh = runtime.jit_kernel(norms._norm_tiles.dispatcher.py_func, None)
    monkeypatch.setattr(norms._norm_tiles, "dispatcher", fresh)
    monkeypatch.setattr(norms._norm_tiles, "loaded", {})
    assert fastopt.global_norm(values) == 5
    assert (len(fresh._cache_hits), len(fresh._cache_misses)) == (1, 0)


@only("cuda-card")
def test_indices_beyond_32_bits(backend):
    size = 2**31 + 5000
    if backend.xp.cuda.runtime.memGetInfo()[0] < 10 * size:
        pytest.skip("this needs 20 GiB of free device memory")
    param, grad = backend.xp.zeros(size, "float32"), backend.xp.zeros(size, "float32")
    grad[-1] = 3
    fastopt.sgd_step(param, grad, lr=1.0)
    assert (float(param[-1]), fastopt.global_norm(param)) == (-3, 3)
