"""Functions that keep state: refused on workers, and measured on copies in one process."""

import importlib
import itertools
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastopt import SamplingError, seed_globals, stochastic_adam, studies
from fastopt.stochastic import statefulness
from tests.support.cluster import shared_client
from tests.support.optional import need
from tests.support.sampling import assert_same_bits, noisy
from tests.support.study_helpers import small_samples

pytestmark = small_samples

X0 = np.full(3, 3.0)
OPTIONS = {"lr": 0.1, "seed": 0}


class Reinforce:
    """A score-function estimator whose baseline moves at every so many calls."""

    def __init__(self, every=1):
        self.baseline, self.calls, self.every = 0.0, 0, every

    def __call__(self, x, rng, *rows):
        noise = rng.standard_normal((*rows, *x.shape))
        cost = ((x + noise) ** 2).sum(axis=-1, keepdims=True) + 50
        gradient = (cost - self.baseline) * noise
        self.calls += 1
        if self.calls % self.every == 0:
            self.baseline += 0.05 * (cost.mean() - self.baseline)
        return gradient


def mostly_from(draw):
    """A gradient of variance 1.0001, of which `rng` gives very little."""
    return lambda x, rng: x + np.array([draw() for _ in x]) + 0.01 * rng.standard_normal(3)


def from_numpy():
    return mostly_from(np.random.default_rng(0).standard_normal)


def from_torch():
    torch = need("torch")
    generator = torch.Generator().manual_seed(0)
    return mostly_from(lambda: torch.randn((), generator=generator).item())


def coin():
    held = np.random.default_rng(0)
    return lambda x, rng: np.full(3, held.integers(2))


def baseline_on_global_noise():
    estimator = Reinforce()
    return lambda x, rng: estimator(x, np.random)


GENERATORS = {
    "numpy": from_numpy,
    "legacy": lambda: mostly_from(np.random.RandomState(0).randn),
    "python": lambda: mostly_from(random.Random(0).gauss),
    "torch": from_torch,
}
CALLS = {
    "adam": lambda g, **more: stochastic_adam(g, X0, 3, n_samples=2, **more),
    "measure": lambda g, **more: studies.measure({"g": g}, X0, n_samples=9, **more),
    "compare": lambda g, **more: studies.compare({"g": g}, X0, 3, replicates=2, **more),
}


def test_processes_refuse_a_function_and_never_call_the_callers_own():
    estimator = Reinforce()
    with pytest.raises(ValueError, match=r"grad keeps state .* use workers=1") as caught:
        CALLS["adam"](estimator, workers=2)
    assert isinstance(caught.value, SamplingError)
    assert (estimator.calls, caught.value.partial.steps) == (0, 0)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("make", [Reinforce, from_numpy, coin, baseline_on_global_noise])
def test_a_cluster_refuses_state(call, make):
    with pytest.raises(SamplingError, match="keeps state between calls"):
        call(make(), workers=shared_client())


def test_state_that_seldom_changes_is_found_at_the_end():
    with pytest.raises(SamplingError, match="keeps state between calls"):
        studies.measure({"g": Reinforce(every=100)}, X0, n_samples=1000, workers=shared_client())


@pytest.mark.parametrize(
    "grad",
    [
        lambda x, rng: noisy(x, np.random.default_rng()),
        lambda x, rng: np.full(3, np.random.default_rng().integers(2)),
        lambda x, rng: x + np.random.randn(3),
        lambda x, rng: x,
    ],
    ids=["normal", "coin", "global", "exact"],
)
def test_fresh_entropy_and_exact_gradients_are_valid(grad):
    for workers in (1, shared_client()):
        assert CALLS["adam"](grad, n_variance_samples=4, workers=workers).steps == 3


@pytest.mark.parametrize(("batched", "driving"), [(False, 1), (False, 3), (True, 2)])
def test_measuring_alters_neither_the_path_nor_the_baseline(batched, driving):
    options = {**OPTIONS, "n_samples": driving, "batched": batched}
    plain, measured = Reinforce(), Reinforce()
    expected = stochastic_adam(plain, X0, 9, **options)
    run = stochastic_adam(measured, X0, 9, n_variance_samples=16, **options)
    assert_array_equal(run.trajectory, expected.trajectory)
    assert vars(measured) == vars(plain)


def test_each_measured_sample_meets_the_baseline_that_its_step_did():
    baselines = [0.0]
    estimator = Reinforce()
    options = {**OPTIONS, "n_variance_samples": 8, "keep_samples": True}
    run = stochastic_adam(
        estimator, X0, 4, callback=lambda _: baselines.append(estimator.baseline), **options
    )

    def frozen(x, rng):
        fresh = Reinforce()
        fresh.baseline = baselines[rng.bit_generator.state["state"]["counter"][3] - 1]
        return fresh(x, rng)

    assert_same_bits(run, stochastic_adam(frozen, X0, 4, **options))


@pytest.mark.parametrize("make", GENERATORS.values(), ids=GENERATORS)
def test_copies_of_a_generator_draw_numbers_of_their_own(make):
    run = stochastic_adam(make(), X0, 5, n_variance_samples=12, **OPTIONS)
    assert_array_equal(run.x, stochastic_adam(make(), X0, 5, **OPTIONS).x)
    assert 0.6 < run.mean_variance.mean() < 1.5


def test_replicates_do_not_share_the_numbers_of_a_generator():
    study = studies.compare({"g": from_numpy()}, X0, 1, replicates=2, keep_samples=True, seed=0)
    first, second = (run.samples for run in study["g"].runs)
    assert np.abs(first - second)[0, 0].max() > 0.2


@pytest.mark.parametrize("drive", [None, "one"])
def test_each_path_of_a_study_is_that_of_a_fresh_estimator(drive):
    def stop(state):
        if state.step == 6:
            raise StopIteration

    estimator = Reinforce()
    options = {**OPTIONS, "replicates": 3, "drive": drive, "reference": "two", "callback": stop}
    study = studies.compare({"one": estimator, "two": estimator}, X0, 50, **options)
    for run in (*study["one"].runs, *study["two"].runs):
        assert_array_equal(run.x, stochastic_adam(Reinforce(), X0, 6, lr=0.1, seed=run.seed).x)
    assert study["one"].mean_variance == study["two"].mean_variance
    assert estimator.calls == 0


def test_a_function_without_state_gives_every_sample_itself_and_keeps_the_global_generators():
    seen, draw = [], np.random.randn
    np.random.seed(0)
    run = stochastic_adam(
        seed_globals(lambda x: seen.append(draw()) or x + seen[-1]), X0, 5, n_variance_samples=4
    )
    assert len(set(seen)) == len(seen) == 4 * run.steps
    assert np.random.rand() == np.random.RandomState(0).rand()


def in_a_generator_object():
    noises = (np.full(3, number % 7) for number in itertools.count())
    return lambda x, rng: x + next(noises)


def in_a_class():
    class Counter:
        calls = 0

    def grad(x, rng):
        Counter.calls += 1
        return x * Counter.calls

    return grad


def in_a_large_array():
    table = np.zeros(100_000)
    return lambda x, rng: x + np.add(table, 1, out=table)[:3]


@pytest.mark.parametrize("make", [in_a_generator_object, in_a_class, in_a_large_array])
def test_state_that_cannot_be_copied_is_refused_only_if_more_is_measured(make):
    assert stochastic_adam(make(), X0, 2, n_samples=4).steps == 2
    with pytest.raises(ValueError, match=r"would alter its path\. That state cannot be copied"):
        stochastic_adam(make(), X0, 2, n_variance_samples=4)


def test_a_function_that_cannot_be_copied_needs_no_copy_if_it_keeps_no_state():
    options = {**OPTIONS, "n_variance_samples": 4}
    run = stochastic_adam(lambda x, rng, held=(c for c in "ab"): noisy(x, rng), X0, 3, **options)
    assert_same_bits(run, stochastic_adam(noisy, X0, 3, **options))


class ThroughAView(Reinforce):
    """Reads x from a view of the buffer to which it writes x."""

    def __init__(self, view=lambda buffer: buffer[1:]):
        super().__init__()
        self.buffer = np.zeros(4)
        self.view = view(self.buffer)

    def __call__(self, x, rng):
        self.buffer[1:] = x
        return super().__call__(np.asarray(self.view), rng)


def through_a_tensor():
    torch = need("torch")
    return ThroughAView(lambda buffer: torch.from_numpy(buffer)[1:])


def learned_baseline():
    torch = need("torch")
    baseline = torch.nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([baseline], lr=0.1, momentum=0.5)

    def grad(x, rng):
        noise = rng.standard_normal(3)
        excess = ((x + noise) ** 2).sum() - baseline
        optimizer.zero_grad()
        excess.square().backward()
        optimizer.step()
        return excess.item() * noise

    return grad


@pytest.mark.parametrize("make", [ThroughAView, through_a_tensor, learned_baseline])
def test_a_copy_computes_what_the_function_would(make):
    (run,) = studies.compare({"g": make()}, X0, 4, replicates=1, **OPTIONS)["g"].runs
    assert_array_equal(run.x, stochastic_adam(make(), X0, 4, **OPTIONS).x)


def test_a_generator_in_an_imported_module_is_refused(tmp_path, monkeypatch):
    source = "import numpy\nheld = numpy.random.default_rng(0)\n"
    source += "def grad(x, rng):\n    return x + held.random(3)\n"
    (tmp_path / "holds_a_generator.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    grad = importlib.import_module("holds_a_generator").grad
    for options in ({"workers": 2}, {"n_variance_samples": 4}):
        with pytest.raises(SamplingError, match="keeps state between calls"):
            CALLS["adam"](grad, **options)


def test_a_baseline_that_seldom_moves_is_not_moved_by_measuring(monkeypatch):
    monkeypatch.setattr(statefulness, "_PROBE_SECONDS", 60)  # A busy machine draws few in time.
    run = stochastic_adam(Reinforce(every=50), X0, 60, n_variance_samples=3, **OPTIONS)
    assert_array_equal(run.x, stochastic_adam(Reinforce(every=50), X0, 60, **OPTIONS).x)


def test_copies_share_the_examples_of_a_long_list_but_not_their_order():
    def make():
        uncopyable = (letter for letter in "ab")
        examples = [(np.full(3, number), uncopyable) for number in range(2000)]

        def grad(x, rng):
            examples.append(examples.pop(0))
            return x - examples[0][0]

        return grad

    run = stochastic_adam(make(), X0, 5, n_variance_samples=3, **OPTIONS)
    assert_array_equal(run.x, stochastic_adam(make(), X0, 5, **OPTIONS).x)
