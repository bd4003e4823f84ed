"""The random bits of stochastic rounding. Any correlation among them would bring a bias back."""

import itertools

import numpy as np
import pytest

from fastopt_kernels.generic.rounding import noise_for
from fastopt_kernels.noise import step_key, tensor_keys

ROLES = range(4)


def noise(size, seed=0, step=1, tensor=0, role=0):
    (key,) = tensor_keys([step_key(seed, step)], [0], [tensor]).tolist()
    return noise_for(np.empty(size, bool), key, role)


def assert_jointly_uniform(*streams, bits):
    """A chi-squared test of the streams' leading bits, which decide most roundings."""
    cells = sum((s.ravel() >> 16 - bits).astype(int) << bits * i for i, s in enumerate(streams))
    counts = np.bincount(cells, minlength=1 << bits * len(streams))
    freedom = counts.size - 1
    statistic = ((counts - counts.mean()) ** 2).sum() / counts.mean()
    assert statistic < freedom + 5.5 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("role", ROLES)
def test_all_sixteen_bits_are_uniform(role):
    assert_jointly_uniform(noise(1 << 20, role=role), bits=16)


@pytest.mark.parametrize("parity", [0, 1])
def test_roles_are_independent(parity):
    streams = [noise(1 << 20, role=role)[parity::2] for role in ROLES]
    assert_jointly_uniform(*streams, bits=4)
    for pair in itertools.combinations(streams, 2):
        assert_jointly_uniform(*pair, bits=8)


@pytest.mark.parametrize("role", ROLES)
def test_elements_are_independent_at_every_distance(role):
    stream = noise(1 << 18, role=role)
    for lag in (1, 2, 3, 8, 32, 768, 1024, 4096, 65536):
        assert_jointly_uniform(stream[:-lag], stream[lag:], bits=5)
    assert_jointly_uniform(stream[:-2], stream[1:-1], stream[2:], bits=4)
    spectrum = np.fft.rfft(stream - 32767.5, 2 * stream.size)
    covariances = np.fft.irfft(abs(spectrum) ** 2)[: stream.size]
    assert abs(covariances[1:] / covariances[0]).max() < 6 / stream.size**0.5


@pytest.mark.parametrize("varied", ["step", "seed", "tensor"])
def test_one_element_is_independent_from_one_step_seed_or_tensor_to_the_next(varied):
    stream = np.array([noise(3, **{varied: value}) for value in range(1, 6001)])
    for element in stream.T:
        assert_jointly_uniform(element, bits=6)
        for lag in (1, 2, 16):
            assert_jointly_uniform(element[:-lag], element[lag:], bits=3)
    assert_jointly_uniform(*stream.T, bits=2)


def test_no_two_seeds_steps_and_tensors_share_a_key():
    step_keys = [step_key(seed, step) for seed in range(8) for step in range(1, 33)]
    choices, numbers = np.mgrid[: len(step_keys), :16].reshape(2, -1).tolist()
    keys = tensor_keys(step_keys, choices, numbers).tolist()
    assert len(set(keys)) == len(choices)
    assert tensor_keys(step_keys, choices[-1:], numbers[-1:]) == keys[-1]
