import importlib
import inspect
import json
import random
import textwrap
from pathlib import Path

import numpy as np
import pytest

import fastopt
from fastopt import compat
from tests.support.optional import need

CASES = json.loads((Path(__file__).parent / "data" / "adam_loop.json").read_text())["cases"]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-30)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_replays_the_original(case):
    replay = iter([sample for step in case["samples"] for sample in step])
    history = compat.adam(lambda _: next(replay), case["thts"], **case["args"], workers=1)

    assert isinstance(history, list)
    assert next(replay, None) is None
    *columns, samples = zip(*history, strict=True)
    for name, column in zip(("t", "thts", "var_cmp", "var_nrm"), columns, strict=True):
        assert_close(column, case["expected"][name])
    given = np.array(case["samples"])
    np.testing.assert_array_equal(samples, given[:, :, 0] if "misc" in case["args"] else given)
    assert history.means.keys() == case["means"].keys()
    for name, mean in case["means"].items():
        assert_close(history.means[name], mean)


def test_takes_the_originals_arguments_in_its_order():
    parameters = list(inspect.signature(compat.adam).parameters)
    original = (
        "grad_func thts iter_n lr beta1 beta2 epsilon sample_n_grad sample_n_var verbose misc"
    )
    assert parameters == [*original.split(), "workers", "seed"]


def test_the_total_drives_and_is_not_summed_again():
    history = compat.adam(lambda _: ([1.0], [-5.0], [-5.0]), [0.0], 1, lr=0.5, misc="parts")
    _, thts, _, _, samples = history[0]
    assert thts == pytest.approx([0.5])
    assert samples == [1.0]


def test_workers_draw_distinct_samples_from_the_global_generators():
    need("pathos")

    def grad_func(thts):
        return np.array([np.random.randn(), random.random()]) - thts

    parallel = compat.adam(grad_func, [0, 0], 10, sample_n_var=8, workers=2)
    serial = compat.adam(grad_func, [0, 0], 10, sample_n_var=8, workers=1, seed=parallel.seed)
    samples = np.array([entry[4] for entry in parallel])
    assert len(np.unique(samples)) == samples.size == 160
    np.testing.assert_array_equal(samples, [entry[4] for entry in serial])
    assert parallel.means == serial.means


def test_the_defaults_run_a_function_that_workers_cannot(tmp_path, monkeypatch):
    need("pathos")
    source = """
        import numpy as np
        STATE = {}

        def init():
            STATE["gains"] = (2.0 for _ in iter(int, 1))

        def grad_func(thts):
            return next(STATE["gains"]) * np.random.randn(1)
    """
    (tmp_path / "original_study.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    study = importlib.import_module("original_study")
    study.init()
    gains = study.STATE["gains"]

    options = {"thts": [0.0], "iter_n": 3, "sample_n_var": 4, "seed": 0}
    expected = compat.adam(lambda _: 2 * np.random.randn(1), workers=1, **options).means
    for grad_func in (study.grad_func, lambda _: next(gains) * np.random.randn(1)):
        assert compat.adam(grad_func, **options).means == expected
    with pytest.raises(TypeError, match="cannot be sent to workers"):
        compat.adam(lambda _: next(gains), workers=2, **options)


def test_the_defaults_give_every_sample_to_a_function_that_keeps_state():
    need("pathos")
    rows = [[float(number)] for number in range(12)]
    remaining = iter(rows)
    history = compat.adam(lambda _: next(remaining), [0.0], 3, sample_n_var=4)
    assert np.concatenate([samples for *_, samples in history]).tolist() == rows


def test_works_in_float64_and_leaves_the_start_alone():
    start = np.ones(2, "float32")
    assert compat.adam(np.negative, start, 1)[0][1].dtype == np.float64
    assert start.tolist() == [1, 1]


def test_a_failure_carries_the_list_so_far():
    with pytest.raises(fastopt.SamplingError, match="step 3") as caught:
        compat.adam(lambda thts: [1.0 if thts[0] < 0.15 else np.nan], [0.0], 9, lr=0.1)
    assert [entry[0] for entry in caught.value.partial] == [1, 2]


def test_a_triple_needs_misc_and_misc_needs_a_triple():
    with pytest.raises(ValueError, match=r"shape \(3, 2\); it must have shape \(2,\)"):
        compat.adam(lambda thts: (thts, thts, thts), [0.0, 0.0], 1)
    with pytest.raises(fastopt.SamplingError, match=r"must return \(total, reparam, correction\)"):
        compat.adam(lambda thts: thts, [0.0, 0.0], 1, misc=1)
    with pytest.raises(ValueError, match="shape"):
        compat.adam(lambda thts: thts, [0.0, 0.0, 0.0], 1, misc=1)


@pytest.mark.parametrize(
    "bad",
    [
        {"sample_n_grad": 0},
        {"sample_n_var": -1},
        {"iter_n": -1},
        {"beta1": 1.0},
        {"beta2": -0.1},
        {"epsilon": 0.0},
        {"thts": [np.nan]},
    ],
    ids=str,
)
def test_refusals_use_the_originals_names(bad):
    with pytest.raises(ValueError, match=f"^{next(iter(bad))} "):
        compat.adam(pytest.fail, **{"thts": [0.0], "iter_n": 1, **bad})


def test_verbose_prints_the_mean_variances(capsys):
    def grad_func(thts):
        noise = np.random.randn(2)
        return thts + noise, thts, noise

    options = {"sample_n_var": 4, "misc": True, "workers": 1}
    history = fastopt.compat.adam(grad_func, [0.0, 1.0], 3, **options)
    printed = dict(line.split(": ") for line in capsys.readouterr().out.splitlines())
    assert len(printed) == 6
    for name, mean in history.means.items():
        assert float(printed[f"mean {name}"]) == pytest.approx(mean, rel=1e-5)
    fastopt.compat.adam(grad_func, [0.0, 1.0], 3, verbose=False, **options)
    assert capsys.readouterr().out == ""
