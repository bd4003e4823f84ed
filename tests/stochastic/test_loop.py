import dataclasses
import io
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fastopt import SamplingError, stochastic_adam
from fastopt.stochastic import settings
from fastopt.stochastic.streams import Streams
from tests.support.backends import only
from tests.support.memory import peak_bytes
from tests.support.optional import need
from tests.support.sampling import assert_same_bits, noisy, noisy_parts

X0 = np.array([1.0, -2.0, 0.5])


def variances(samples):
    norms = np.linalg.norm(samples, axis=-1)
    return samples.var(axis=1, ddof=1).mean(axis=-1), norms.var(axis=1, ddof=1)


@pytest.mark.parametrize(("driving", "measured"), [(4, None), (1, 5), (2, 5), (5, 2)])
@pytest.mark.parametrize("maximize", [False, True])
def test_matches_pytorch_on_the_same_streams(driving, measured, maximize):
    torch = need("torch")
    options = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "maximize": maximize}
    run = stochastic_adam(
        noisy, X0, 12, n_samples=driving, n_variance_samples=measured, seed=5, **options
    )

    x, streams, drawn = torch.tensor(X0), Streams(5), []
    optimizer = torch.optim.Adam([x], fused=False, **options)
    for step in range(1, 13):
        np.testing.assert_allclose(run.trajectory[step - 1], x, rtol=1e-12)
        drawn.append([noisy(x.numpy(), streams.at(step, index)) for index in range(5)])
        x.grad = torch.tensor(np.mean(drawn[-1][:driving], axis=0))
        optimizer.step()
    np.testing.assert_allclose(run.x, x, rtol=1e-12)
    expected = variances(np.array(drawn)[:, : measured or driving])
    np.testing.assert_allclose([run.mean_variance, run.norm_variance], expected, rtol=1e-9)


@pytest.mark.parametrize("batched", [False, True])
def test_every_back_end_gives_the_same_run(backend, batched):
    def grad_on(xp):
        def grad(x, rng, *count):
            noise = xp.asarray(rng.standard_normal((*count, 2, 3)))
            return {"signal": x + noise, "noise": noise * noise}

        return grad

    start = np.arange(6.0).reshape(2, 3)
    options = {"n_samples": 2, "n_variance_samples": 3, "keep_samples": True, "seed": 0}
    options |= {"lr": 0.1, "batched": batched}
    run = stochastic_adam(grad_on(backend.xp), backend.array(start), 3, **options)

    samples = backend.host(run.samples)
    x, m, v = start, 0, 0
    for step in (1, 2, 3):
        gradient = samples[step - 1, :2].mean(axis=0)
        m, v = 0.9 * m + 0.1 * gradient, 0.999 * v + 0.001 * gradient**2
        x = x - 0.1 * (m / (1 - 0.9**step)) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8)
        np.testing.assert_allclose(backend.host(run.trajectory)[step], x, rtol=1e-12)
    np.testing.assert_allclose(backend.host(run.x), x, rtol=1e-12)
    measured = [run.mean_variance, run.norm_variance]
    np.testing.assert_allclose(measured, variances(samples.reshape(3, 3, 6)), rtol=1e-9)
    first = grad_on(np)(start, Streams(0).at(1, 0), *[2] * batched)
    np.testing.assert_allclose(samples[0, :2] if batched else samples[0, 0], sum(first.values()))


@only("cuda-generic", "cuda-card")
def test_device_parameters_stay_in_this_process_and_on_their_device(backend):
    start = backend.array(X0)
    with pytest.raises(ValueError, match="workers is 2, but x0 is on cuda:0"):
        stochastic_adam(pytest.fail, start, 1, n_samples=2, workers=2)
    with pytest.raises(ValueError, match="grad is on the host, but x0 is on cuda:0"):
        stochastic_adam(lambda x, rng: np.ones(3), start, 1)


def test_parts_add_up_and_are_measured_apart():
    run = stochastic_adam(noisy_parts, X0, 5, n_samples=6, seed=2, keep_samples=True)
    streams = Streams(2)
    drawn = [
        [noisy_parts(run.trajectory[step], streams.at(step + 1, index)) for index in range(6)]
        for step in range(5)
    ]
    parts = {name: np.array([[d[name] for d in row] for row in drawn]) for name in drawn[0][0]}
    assert list(run.parts) == ["pull", "noise", "jump"]
    np.testing.assert_array_equal(run.samples, sum(parts.values()))
    for name, part in run.parts.items():
        measured = [part.mean_variance, part.norm_variance]
        np.testing.assert_allclose(measured, variances(parts[name]), rtol=1e-9, atol=1e-28)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("driving", [1, 3])
def test_measuring_never_alters_the_path(batched, driving):
    def grad(x, rng, *count):
        # Two draws, so that a batch's first rows would change with its size.
        return x + rng.standard_normal((*count, 3)) * rng.random((*count, 3))

    options = {"n_samples": driving, "batched": batched, "seed": 0, "keep_samples": True}
    runs = [stochastic_adam(grad, X0, 9, n_variance_samples=v, **options) for v in (None, 1, 2, 16)]
    for run in runs:
        np.testing.assert_array_equal(run.trajectory, runs[0].trajectory)
        assert len(np.unique(run.samples)) == run.samples.size


def test_one_sample_has_no_variance():
    run = stochastic_adam(noisy_parts, X0, 3)
    assert np.isnan([run.mean_variance, run.norm_variance, *run.parts["noise"]]).all()


def test_a_chosen_seed_is_reported_and_repeats_the_run():
    run = stochastic_adam(noisy, X0, 5, n_samples=2)
    assert_same_bits(run, stochastic_adam(noisy, X0, 5, n_samples=2, seed=run.seed))
    assert stochastic_adam(noisy, X0, 5, n_samples=2).seed != run.seed


def test_lr_may_be_a_function_of_the_step():
    run = stochastic_adam(lambda x, rng: [1.0], [0.0], 3, lr=lambda step: step, eps=1e-30)
    np.testing.assert_allclose(run.trajectory[:, 0], [0, -1, -3, -6])
    with pytest.raises(ValueError, match=r"lr\(2\) must be a finite number at least 0"):
        stochastic_adam(noisy, X0, 3, lr=lambda step: 1.5 - step)


@pytest.mark.parametrize(
    ("every", "kept"), [(1, range(8)), (3, [0, 3, 6, 7]), (7, [0, 7]), (9, [0, 7]), (None, [0, 7])]
)
def test_a_thinned_trajectory_keeps_both_ends(every, kept):
    whole = stochastic_adam(noisy, X0, 7, seed=0).trajectory
    run = stochastic_adam(noisy, X0, 7, seed=0, trajectory_every=every)
    assert run.trajectory_steps.tolist() == list(kept)
    np.testing.assert_array_equal(run.trajectory, whole[kept])
    assert run.samples is None


def test_memory_does_not_grow_with_unkept_samples_or_points():
    def peak(steps):
        keywords = {"n_samples": 4, "trajectory_every": None}
        return peak_bytes(lambda: stochastic_adam(noisy, np.ones(5000), steps, **keywords))

    stochastic_adam(noisy, X0, 1, n_samples=4)  # Compiles.
    assert peak(60) < peak(3) + 5000 * 8


def test_no_steps():
    run = stochastic_adam(pytest.fail, X0, 0, n_samples=2, keep_samples=True)
    assert (run.steps, run.mean_variance.shape, run.samples.shape) == (0, (0,), (0, 2, 3))
    assert run.trajectory.tolist() == [X0.tolist()]


@pytest.mark.parametrize(
    "start",
    [
        2.0,
        [[1, 2], [3, 4]],
        np.array(2.0, "float32"),
        np.arange(6, dtype="float32").reshape(2, 3).T,
        np.arange(10.0)[::-3],
        np.broadcast_to(1.0, (2, 2)),
    ],
    ids=["number", "integers", "0-d", "fortran", "reversed", "broadcast"],
)
def test_any_start_keeps_its_shape_and_float_width(start):
    before = np.array(start)
    dtype = "float32" if before.dtype == "float32" else "float64"

    def grad(x, rng):
        assert (type(x), x.shape, x.dtype) == (np.ndarray, before.shape, dtype)
        return noisy(x, rng).T.copy().T

    run = stochastic_adam(grad, start, 3, n_samples=2, lr=0.1, seed=0)
    flat = stochastic_adam(noisy, before.astype(dtype).ravel(), 3, n_samples=2, lr=0.1, seed=0)
    np.testing.assert_array_equal(run.x, flat.x.reshape(before.shape), strict=True)
    assert run.trajectory.shape == (4, *before.shape)
    np.testing.assert_array_equal(start, before)


def test_tensors_go_in_and_come_out():
    torch = need("torch")

    def grad(x, rng):
        x.requires_grad_()
        loss = (x + torch.from_numpy(rng.standard_normal(3))).square().sum() / 2
        return torch.autograd.grad(loss, x, create_graph=True)[0]

    seen = []
    start = torch.tensor(X0, requires_grad=True)
    run = stochastic_adam(grad, start, 4, n_samples=2, seed=0, callback=seen.append)
    assert all(isinstance(item, torch.Tensor) for item in (run.x, run.trajectory, seen[0].x))
    np.testing.assert_array_equal(run.x, stochastic_adam(noisy, X0, 4, n_samples=2, seed=0).x)
    assert start.tolist() == X0.tolist()


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("wrap", [lambda array: array, lambda array: {"only": array}])
def test_grad_may_write_to_x_and_reuse_its_buffer(batched, wrap):
    buffer = np.empty((2, 3) if batched else 3)

    def tidy(x, rng, *count):
        return wrap(x + rng.standard_normal(buffer.shape))

    def messy(x, rng, *count):
        np.add(x, rng.standard_normal(buffer.shape), out=buffer)
        x[...] = np.nan
        return wrap(buffer)

    options = {"n_samples": 2, "n_variance_samples": 4, "seed": 0, "keep_samples": True}
    assert_same_bits(
        *(stochastic_adam(f, X0, 4, batched=batched, **options) for f in (tidy, messy))
    )


def test_a_callback_sees_each_step_can_stop_the_run_and_cannot_alter_it():
    seen = []

    def callback(state):
        seen.append((state.step, *state.x, state.mean_variance, state.norm_variance))
        state.x[...] = np.nan
        with pytest.raises(dataclasses.FrozenInstanceError):
            state.step = 0
        if state.step == 4:
            raise StopIteration

    run = stochastic_adam(noisy, X0, 99, n_samples=3, seed=0, callback=callback)
    plain = stochastic_adam(noisy, X0, 4, n_samples=3, seed=0)
    assert_same_bits(run, plain)
    assert (run.stopped, plain.stopped) == (True, False)
    expected = [[1, 2, 3, 4], *run.trajectory[1:].T, run.mean_variance, run.norm_variance]
    np.testing.assert_array_equal(np.transpose(seen), expected)


def test_only_the_callback_can_stop_the_run_quietly():
    with pytest.raises(SamplingError, match="grad raised StopIteration"):
        stochastic_adam(lambda x, rng: next(iter([])), X0, 3, callback=print)
    with pytest.raises(ZeroDivisionError):
        stochastic_adam(noisy, X0, 3, callback=lambda state: 1 / 0)


@pytest.mark.parametrize(
    ("terminal", "progress", "shown"),
    [(False, None, False), (True, None, True), (True, False, False), (False, True, True)],
)
def test_progress_shows_on_a_terminal_or_on_request(monkeypatch, capsys, terminal, progress, shown):
    need("tqdm")
    errors = io.StringIO()
    errors.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", errors)
    stochastic_adam(noisy, X0, 7, progress=progress)
    assert "0/7" in errors.getvalue() if shown else errors.getvalue() == ""
    assert capsys.readouterr().out == ""


def test_runs_in_several_threads_do_not_disturb_each_other():
    def run(_):
        return stochastic_adam(noisy, X0, 100, n_samples=4, seed=0)

    with ThreadPoolExecutor(3) as threads:
        for result in threads.map(run, range(3)):
            assert_same_bits(result, run(None))


def test_a_run_pickles_and_prints_briefly():
    run = stochastic_adam(noisy_parts, X0, 500, n_samples=2, seed=4)
    assert_same_bits(run, pickle.loads(pickle.dumps(run)))
    assert repr(run).startswith("Run(steps=500, seed=4, x=")
    assert len(repr(run)) < 150


def test_the_default_trajectory_is_thinned_to_fit_and_resumes_alike(monkeypatch, tmp_path):
    options = {"seed": 0, "checkpoint": tmp_path / "run.npz"}
    monkeypatch.setattr(settings, "_TRAJECTORY_BYTES", 8 * X0.nbytes)
    whole = stochastic_adam(noisy, X0, 50, seed=0, trajectory_every=1)
    assert len(whole.trajectory) == 51
    stochastic_adam(noisy, X0, 12, trajectory_every=1, **options)
    for steps, every in [(15, 2), (16, 4), (50, 8)]:
        run = stochastic_adam(noisy, X0, steps, **options)
        assert run.trajectory_steps.tolist() == [*range(0, steps, every), steps]
        np.testing.assert_array_equal(run.trajectory, whole.trajectory[run.trajectory_steps])
        assert_same_bits(run, stochastic_adam(noisy, X0, steps, seed=0))


def test_batch_size_fixes_the_rows_of_every_call():
    rows = []

    def grad(x, rng, k):
        rows.append(k)
        return x + rng.standard_normal((k, 3))

    options = {"n_samples": 4, "n_variance_samples": 6, "batched": True}
    stochastic_adam(grad, X0, 2, batch_size=2, **options)
    assert rows == [2] * 6
    with pytest.raises(ValueError, match="batch_size is 4; it must divide"):
        stochastic_adam(grad, X0, 2, batch_size=4, **options)
    with pytest.raises(ValueError, match="batch_size is 1, but batched is False"):
        stochastic_adam(noisy, X0, 2, batch_size=1)


def test_only_the_users_function_runs_under_the_users_errstate(tmp_path):
    def tiny(x, rng):
        assert np.geterr()["under"] == "raise"
        return {"a": np.full(3, 1e-50), "b": np.full(3, rng.random() * 1e-44)}

    options = {"n_variance_samples": 3, "seed": 0, "checkpoint": tmp_path / "run.npz"}
    with np.errstate(all="raise"):
        for steps in (2, 4):
            assert stochastic_adam(tiny, X0.astype("float32"), steps, **options).steps == steps
