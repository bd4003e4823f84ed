"""Functions reach workers from wherever they were written."""

import functools
import importlib.util
import random
import sys
import textwrap

import numpy as np
import pytest

from fastopt import seed_globals, stochastic_adam
from tests.support.optional import need
from tests.support.sampling import assert_same_bits, run_script


@pytest.fixture(autouse=True)
def _needs_pathos():
    need("pathos")


def test_a_script_without_a_guard_runs_once_and_sends_all_that_it_defines(tmp_path):
    package = tmp_path / "local"
    package.mkdir()
    (package / "__init__.py").write_text("")
    (package / "inner.py").write_text("def double(x):\n    return 2 * x\n")
    source = """
        import abc, dataclasses, enum, functools, typing
        import numpy as np
        import fastopt, local.inner

        print("started")
        SCALE = 1.0
        Item = typing.TypeVar("Item")

        class Pair(typing.NamedTuple):
            low: float
            high: float = 1.0

            def widened(self):
                return Pair(self.low - SCALE)

        class Sign(enum.Enum):
            MINUS = -1

            def applied(self, x):
                return self.value * x

        class Base(abc.ABC, typing.Generic[Item]):
            @functools.cached_property
            def limits(self):
                return self.bounds.widened()

            def noise(self, rng):
                return np.array([rng.uniform(*self.limits) * SCALE for _ in range(2)])

        @dataclasses.dataclass(frozen=True)
        class Model(Base):
            bounds: Pair
            sign: Sign

            def grad(self, x, rng):
                assert self.sign is Sign.MINUS
                pull = self.sign.applied(local.inner.double(x))
                return pull + super().noise(rng) * factorial(3)

        @functools.cache
        def factorial(n):
            return n * factorial(n - 1) if n else 1

        def final(workers):
            grad = lambda x, rng: Model(Pair(0, 1), Sign.MINUS).grad(x, rng)
            with fastopt.use_backend("generic"):
                run = fastopt.stochastic_adam(grad, [1, 2], 3, n_samples=4, seed=0, workers=workers)
            return run.mean_variance.tolist()

        first = final(2)
        assert first == final(1)
        SCALE = 5.0  # A cached pool would keep the old value.
        assert final(2) == final(1) != first
    """
    assert run_script(tmp_path, source) == "started\n"


def test_workers_run_pytorch_and_numba_after_both_have_used_threads_here(tmp_path):
    need("torch")
    source = """
        import numba, numpy as np, torch
        import fastopt

        torch.set_num_threads(2)
        (torch.ones(500, 500) @ torch.ones(500, 500)).exp().sum()
        fastopt.gradient_stats(np.ones((4, 100_000)))
        layer = torch.nn.Linear(3, 1).double()

        @numba.njit
        def halve(value):
            return value / 2

        def f(x):
            torch.ones(1_000_000).exp()
            x.requires_grad_()
            layer(x * torch.randn(3)).square().sum().backward()
            return x.grad * halve(1.0)

        serial, parallel = (
            fastopt.stochastic_adam(
                fastopt.seed_globals(f), torch.ones(3).double(), 3, n_samples=4, seed=0, workers=n
            )
            for n in (1, 2)
        )
        assert serial.mean_variance.all()
        print(torch.equal(serial.trajectory, parallel.trajectory))
    """
    assert run_script(tmp_path, source) == "True\n"


def test_a_file_that_was_loaded_by_its_path_is_sent_by_value(tmp_path, monkeypatch):
    source = """
        import numpy as np

        class Noise:
            def draw(self, rng):
                return rng.random(2) * SCALE

        def grad(x, rng):
            return np.sin(x) + Noise().draw(rng)
    """
    (tmp_path / "model.py").write_text(textwrap.dedent(source))
    spec = importlib.util.spec_from_file_location("not_on_the_path", tmp_path / "model.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    module.SCALE = 3.0

    options = {"x0": np.ones(2), "steps": 2, "n_samples": 4, "seed": 0}
    assert_same_bits(*(stochastic_adam(module.grad, workers=n, **options) for n in (1, 2)))
    assert sys.modules[spec.name] is module


def test_generated_functions_that_belong_to_no_module_are_sent_by_value():
    # SymPy's `lambdify` makes such functions.
    scale = functools.cache(eval("lambda: 2.0", {}))
    grad = eval("lambda x, rng: x + scale() * rng.random(2)", {"scale": scale})
    assert grad.__module__ is None
    scale.__qualname__ = "scale"
    options = {"x0": np.ones(2), "steps": 2, "n_samples": 4, "seed": 0}
    assert_same_bits(*(stochastic_adam(grad, workers=n, **options) for n in (1, 2)))


def test_a_captured_global_generator_is_the_workers_own_and_not_a_copy():
    held = [np.random.randn, random.random, functools.partial(random.gauss, 0, 1)]
    held.append(need("scipy.stats").expon(2).rvs)
    grad = seed_globals(lambda x: [draw() for draw in held])
    options = {"x0": np.ones(4), "steps": 2, "n_samples": 4, "seed": 0, "keep_samples": True}
    assert_same_bits(*(stochastic_adam(grad, workers=n, **options) for n in (1, 2)))
