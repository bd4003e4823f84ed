"""What the loop refuses, and what it hands back when it cannot go on."""

import itertools
import pickle
import sys

import numpy as np
import pytest

from fastopt import SamplingError, stochastic_adam
from fastopt.stochastic.path import AdamPath
from tests.support.optional import need
from tests.support.sampling import assert_same_bits, noisy, run_script

X0 = np.array([1.0, -2.0, 0.5])
OPTIONS = {"n_samples": 2, "n_variance_samples": 4, "seed": 0, "keep_samples": True}


def spoiled(call, result):
    """`noisy`, except that one sample, counted from 0 over steps of four, is `result()`."""

    def grad(x, rng):
        _, index, _, step = rng.bit_generator.state["state"]["counter"]
        return result() if 4 * (step - 1) + index == call else noisy(x, rng)

    return grad


def failure(grad, start=X0, **options):
    with pytest.raises(SamplingError) as caught:
        stochastic_adam(grad, start, 9, **{**OPTIONS, **options})
    return caught.value


def test_an_exception_is_the_cause_and_the_finished_steps_come_with_it():
    error = failure(spoiled(4 * 2 + 3, lambda: 1 / 0))
    assert str(error) == "step 3, sample 3: grad raised ZeroDivisionError: division by zero"
    assert isinstance(error.__cause__, ZeroDivisionError)
    for copy in (error, pickle.loads(pickle.dumps(error))):
        assert (copy.step, copy.sample, copy.exit_code) == (3, 3, None)
        assert_same_bits(copy.partial, stochastic_adam(noisy, X0, 2, **OPTIONS))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    ("driving", "measured", "sample"), [(2, 4, 1), (2, 4, 3), (4, 2, 3), (4, 1, 0), (1, 4, 0)]
)
def test_a_sample_that_is_not_finite_stops_the_run_before_the_step(
    value, driving, measured, sample
):
    counts = {"n_samples": driving, "n_variance_samples": measured}
    error = failure(spoiled(4 + sample, lambda: [0, 0, value]), **counts)
    assert str(error) == f"step 2, sample {sample}: grad returned {value} at flat index 2"
    assert_same_bits(error.partial, stochastic_adam(noisy, X0, 1, **{**OPTIONS, **counts}))


def test_every_back_end_finds_nan_and_names_its_part(backend):
    rows = np.zeros((4, 3))
    rows[2, 1] = np.nan

    def grad(x, rng, k):
        return {"good": backend.array(np.ones((k, 3))), "bad": backend.array(rows)}

    error = failure(grad, backend.array(X0), n_samples=4, batched=True)
    assert str(error) == "step 1, sample 2: grad returned nan at flat index 1 of part 'bad'"
    assert backend.host(error.partial.x).tolist() == X0.tolist()


@pytest.mark.parametrize(("dtype", "size"), [("float64", 1e160), ("float32", 1e25)])
def test_a_gradient_whose_square_overflows_moves_x_as_a_smaller_one_does(dtype, size):
    large, smaller = (
        stochastic_adam(spoiled(4, lambda s=s: [0, s, 0]), X0.astype(dtype), 9, **OPTIONS).x
        for s in (size, 1e15)
    )
    np.testing.assert_allclose(large, smaller, rtol=1e-6)


def test_a_step_that_would_overflow_x_stops_the_run():
    start = np.full(3, -3.4e38, "float32")
    error = failure(lambda x, rng: np.ones(3), start, lr=1e37)
    assert str(error).startswith("step 1: Adam's state would overflow float32")
    assert error.partial.x.tolist() == start.tolist()


def test_a_sample_too_large_for_float32_is_not_passed_over():
    assert "inf" in str(failure(spoiled(3, lambda: np.full(3, 1e300)), X0.astype("float32")))


@pytest.mark.parametrize("call", [0, 5])
@pytest.mark.parametrize(
    ("result", "kind", "message"),
    [
        (np.ones((3, 1)), ValueError, "has shape (3, 1); it must have shape (3,)"),
        (np.ones(1), ValueError, "has shape (1,)"),
        (1.0, ValueError, "has shape ()"),
        ((X0, X0, X0), ValueError, "has shape (3, 3)"),
        (None, TypeError, "got NoneType"),
        (X0 * 1j, TypeError, "complex"),
        (np.ma.array(X0), TypeError, "masked"),
        ({}, ValueError, "empty dict"),
    ],
)
def test_an_unusable_result_is_refused(call, result, kind, message):
    error = failure(spoiled(call, lambda: result))
    assert isinstance(error, kind)
    assert message in str(error)
    assert (error.partial.steps, error.sample) == divmod(call, 4)


def test_parts_are_checked_one_by_one_and_must_not_change():
    def giving(*results):
        replay = iter(results)
        return str(failure(lambda x, rng: next(replay), n_samples=4))

    assert "part 'b' of the result of grad has shape (2,)" in giving({"a": X0, "b": X0[:2]})
    assert "names must be strings" in giving({0: X0})
    assert "the parts 'b', but an earlier one had the parts 'a'" in giving({"a": X0}, {"b": X0})
    assert "no named parts, but an earlier" in giving(*[{"a": X0}] * 4, X0)
    assert "an earlier one had no named parts" in giving(*[X0] * 5, {"a": X0})


def test_parts_may_come_in_any_order():
    replay = iter([{"a": [1.0], "b": [5.0]}, {"b": [5.0], "a": [3.0]}])
    run = stochastic_adam(lambda x, rng: next(replay), [0.0], 1, n_samples=2)
    assert (run.parts["a"].mean_variance, run.parts["b"].mean_variance) == (2, 0)


def test_a_batch_must_have_its_rows():
    error = failure(lambda x, rng, k: x, n_samples=3, batched=True)
    assert str(error) == "step 1: the result of grad has shape (3,); it must have shape (3, 3)"


def test_a_function_with_the_wrong_arguments_gets_a_hint():
    assert "seed_globals adapts" in str(failure(lambda x: x))
    assert "grad(x, rng, k)" in str(failure(noisy, batched=True))
    assert "seed_globals" not in str(failure(lambda x, rng: len(5)))


def test_ctrl_c_at_any_line_of_a_step_leaves_whole_steps():
    def interrupted_at(line):
        lines = itertools.count()

        def trace(frame, event, argument):
            if frame.f_code is not AdamPath.advance.__code__:
                return None
            if frame.f_locals["self"].step and next(lines) == line:
                raise KeyboardInterrupt
            return trace

        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            with pytest.raises(KeyboardInterrupt) as caught:
                stochastic_adam(noisy, X0, 9, **OPTIONS)
        finally:
            sys.settrace(earlier)
        return caught.value.partial

    runs = [interrupted_at(line) for line in range(30)]
    assert {1, 2} <= {run.steps for run in runs}
    for run in runs:
        assert_same_bits(run, stochastic_adam(noisy, X0, run.steps, **OPTIONS))


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        ("grad", X0, TypeError),
        ("x0", [], ValueError),
        ("x0", [1.0, np.inf], ValueError),
        ("x0", [1j], TypeError),
        ("x0", np.ma.array(X0), TypeError),
        ("steps", -1, ValueError),
        ("steps", 2.0, TypeError),
        ("lr", np.nan, ValueError),
        ("lr", -1, ValueError),
        ("betas", (0.9, 1.0), ValueError),
        ("eps", -1e-8, ValueError),
        ("eps", 1e60, ValueError),
        ("eps_mode", "hat", ValueError),
        ("maximize", "no", TypeError),
        ("n_samples", 0, ValueError),
        ("n_variance_samples", 0, ValueError),
        ("seed", -1, ValueError),
        ("seed", np.random.default_rng(0), TypeError),
        ("workers", 0, ValueError),
        ("workers", -2, ValueError),
        ("workers", "all", TypeError),
        ("workers", True, TypeError),
        ("batched", 1, TypeError),
        ("progress", "yes", TypeError),
        ("callback", 3, TypeError),
        ("trajectory_every", 0, ValueError),
        ("keep_samples", None, TypeError),
        ("checkpoint", True, TypeError),
        ("checkpoint", ".", ValueError),
        ("checkpoint", "no such folder/run.npz", ValueError),
    ],
)
def test_a_bad_argument_is_named_before_anything_is_drawn(name, value, kind):
    arguments = {"grad": pytest.fail, "x0": X0.astype("float32"), "steps": 1, name: value}
    with pytest.raises(kind, match=f"^{name}"):
        stochastic_adam(**arguments)


def test_a_batched_function_takes_no_workers():
    with pytest.raises(ValueError, match="workers is -1, but a batched grad"):
        stochastic_adam(pytest.fail, X0, 1, batched=True, workers=-1)


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
@pytest.mark.parametrize("kind", ["stochastic_adam", "compare"])
def test_running_out_of_memory_still_gives_x(tmp_path, kind):
    source = """
        import resource, sys, warnings, numpy as np, psutil, fastopt

        def final(size, steps, callback=None):
            options = {"lr": 0.5, "trajectory_every": 1, "callback": callback}
            grad, x0 = lambda x, rng: np.ones(size), np.zeros(size)
            try:
                if sys.argv[1] == "stochastic_adam":
                    fastopt.stochastic_adam(grad, x0, steps, **options)
                else:
                    options |= {"replicates": 1, "n_variance_samples": 1}
                    fastopt.studies.compare({"g": grad}, x0, steps, **options)
            except MemoryError as error:
                return error.partial["g"].runs[0] if sys.argv[1] == "compare" else error.partial

        def squeeze(state):  # Leaves no room for a second copy of the 160 MB of points.
            if state.step == 400:
                limit = psutil.Process().memory_info().vms + (80 << 20)
                resource.setrlimit(resource.RLIMIT_AS, (limit, limit))

        with fastopt.use_backend("generic"), warnings.catch_warnings(action="ignore"):
            final(2, 2)
            run = final(50_000, 400, squeeze)
        print(run.steps, run.trajectory_steps, run.x[0].round())
    """
    need("psutil")
    assert run_script(tmp_path, source, kind) == "400 [  0 400] -200.0\n"


def test_an_exception_from_the_callback_has_the_finished_steps_too():
    with pytest.raises(ZeroDivisionError) as caught:
        stochastic_adam(noisy, X0, 9, callback=lambda state: 1 / (3 - state.step), **OPTIONS)
    assert_same_bits(caught.value.partial, stochastic_adam(noisy, X0, 3, **OPTIONS))
