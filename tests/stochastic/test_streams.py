import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastopt
from fastopt.stochastic.streams import Streams, derive_seed, resolve_seed
from tests.support.optional import need


def draws(rng):
    # An odd count of 32-bit numbers leaves half a word in the generator's buffer.
    return (*rng.integers(1 << 32, size=3, dtype="uint32"), *rng.random(2))


def test_a_stream_is_philox_at_a_documented_counter():
    key = np.random.SeedSequence(7, spawn_key=(0, 0)).generate_state(2, "uint64")
    expected = np.random.Generator(np.random.Philox(key=key, counter=[0, 5, 0, 3]))
    assert draws(Streams(7).at(3, 5)) == draws(expected)


def test_a_stream_does_not_depend_on_what_was_drawn_before():
    used = Streams(1)
    draws(used.at(9, 9))
    assert draws(used.at(2, 3)) == draws(Streams(1).at(2, 3))
    assert draws(pickle.loads(pickle.dumps(used)).at(2, 3)) == draws(Streams(1).at(2, 3))


def test_a_stream_does_not_depend_on_a_state_that_a_function_assigned():
    used = Streams(4)
    used.at(7, 1).bit_generator.state = np.random.Philox(0).state
    assert draws(used.at(7, 2)) == draws(Streams(4).at(7, 2))


def test_no_two_streams_overlap_nor_do_their_jumps_or_children():
    words = []
    for seed in (0, 1, derive_seed(0, 0), derive_seed(0, 1), 2**200):
        streams = Streams(seed)
        for step, index in np.ndindex(4, 4):
            rng = streams.at(step, index)
            relatives = [rng.bit_generator.jumped(), *rng.bit_generator.spawn(2), rng.bit_generator]
            words += [bits.random_raw(50) for bits in relatives]
    assert len(np.unique(words)) == np.size(words)


def test_spawned_generators_depend_only_on_the_sample():
    used = Streams(1)
    used.at(1, 0).spawn(3)
    rng = used.at(1, 1)
    children = [*rng.spawn(1), *rng.spawn(1)]
    assert list(map(draws, children)) == list(map(draws, Streams(1).at(1, 1).spawn(2)))


def test_neighbouring_streams_are_uncorrelated():
    streams = Streams(0)
    first = np.array([streams.at(*place).standard_normal() for place in np.ndindex(100, 100)])
    grid = first.reshape(100, 100)
    assert abs(first.mean()) < 0.04
    assert abs(first.var() - 1) < 0.06
    assert abs((grid[1:] * grid[:-1]).mean()) < 0.04
    assert abs((grid[:, 1:] * grid[:, :-1]).mean()) < 0.04


def test_chosen_seeds_differ_and_survive_a_float():
    seeds = [resolve_seed(None), resolve_seed(None), derive_seed(5, 1)]
    assert len(set(seeds)) == 3
    assert all(int(float(seed)) == seed for seed in seeds)


def from_globals(x):
    return np.array([random.gauss(0, 1), np.random.randn()])


def sampled(f, seed=0):
    grad = fastopt.seed_globals(f)
    return fastopt.stochastic_adam(grad, [0.0, 0.0], 4, n_samples=5, seed=seed, keep_samples=True)


def test_seed_globals_gives_each_sample_its_own_repeatable_numbers():
    samples = sampled(from_globals).samples
    assert len(np.unique(samples)) == samples.size
    np.testing.assert_array_equal(samples, sampled(from_globals).samples)
    assert not np.isin(samples, sampled(from_globals, seed=1).samples).any()


def test_seed_globals_restores_the_callers_generators_even_after_an_error():
    def next_numbers(interlude):
        random.seed(3)
        np.random.seed(3)
        from_globals(None)  # Each generator now holds a spare normal number.
        interlude()
        return from_globals(None).tolist()

    def failing_run():
        with pytest.raises(fastopt.SamplingError):
            sampled(lambda x: from_globals(x)[5])

    expected = next_numbers(lambda: None)
    assert next_numbers(lambda: sampled(from_globals)) == expected
    assert next_numbers(failing_run) == expected


def test_seed_globals_from_several_threads():
    expected = sampled(from_globals).samples
    with ThreadPoolExecutor(3) as threads:
        for run in threads.map(sampled, [from_globals] * 6):
            np.testing.assert_array_equal(run.samples, expected)


def test_seed_globals_passes_the_size_of_a_batch_on():
    grad = fastopt.seed_globals(lambda x, k: np.random.randn(k, 2))
    one, other = (
        fastopt.stochastic_adam(grad, [0, 0], 3, n_samples=4, batched=True, seed=1) for _ in "12"
    )
    np.testing.assert_array_equal(one.mean_variance, other.mean_variance)


def test_seed_globals_reaches_pytorch():
    torch = need("torch")
    state = torch.get_rng_state()
    samples = sampled(lambda x: torch.randn(2)).samples
    assert torch.equal(state, torch.get_rng_state())
    assert len(np.unique(samples)) == samples.size
    torch.rand(1)
    np.testing.assert_array_equal(samples, sampled(lambda x: torch.randn(2)).samples)


def test_seed_globals_reaches_a_pytorch_that_the_first_call_loads(monkeypatch):
    torch = need("torch")
    expected = sampled(lambda x: torch.randn(2)).samples

    def loads_pytorch(x):
        sys.modules["torch"] = torch
        return torch.randn(2)

    monkeypatch.delitem(sys.modules, "torch")
    np.testing.assert_array_equal(sampled(loads_pytorch).samples, expected)
