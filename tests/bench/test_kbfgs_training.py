"""The long K-BFGS benchmark keeps what it has measured, however a training or the picture ends."""

import json
import math
from importlib import import_module

import pytest

from fastopt_bench.operations import kbfgs
from fastopt_bench.runner import Plan, run_case
from tests.support.optional import need


@pytest.fixture
def run(monkeypatch, tmp_path):
    """The tiny case, made to save its results as the full one does."""
    need("torch"), need("mlxtend"), need("matplotlib")
    operation = kbfgs.kbfgs_training
    sizes = operation.cases[0].arguments(tiny=True)
    images = kbfgs._images(sizes["width"], sizes["batch"])
    monkeypatch.setattr(kbfgs, "_images", lambda width, batch: images)
    monkeypatch.setattr(kbfgs, "_FULL_WIDTH", sizes["width"])
    monkeypatch.setattr(kbfgs, "_ADAM_RATES", (0.001,))
    monkeypatch.setattr(kbfgs, "_OUTPUT", tmp_path)
    monkeypatch.setattr(kbfgs, "_compile", lambda *arguments: None)

    def run():
        result = run_case(operation, operation.cases[0], Plan(tiny=True))
        assert not result.failures, "\n".join(result.failures.values())
        return result.figures, json.loads((tmp_path / "kbfgs.json").read_text())

    return run


def test_runs_that_diverge_are_reported_saved_and_drawn(run, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(kbfgs, "_LR", 1e30)
    figures, saved = run()
    assert [math.isnan(found["loss"]) for found in figures.values()] == [True, True, False]
    assert saved["K-BFGS(L)"]["steps"] == [0, 1]
    assert (tmp_path / "kbfgs.png").read_bytes().startswith(b"\x89PNG")
    messages = capsys.readouterr().err
    assert "K-BFGS diverged at step 1" in messages
    assert "Traceback" not in messages


def test_a_picture_that_fails_loses_no_figure(run, monkeypatch, capsys):
    monkeypatch.setattr(import_module("examples.kbfgs_autoencoder"), "plot", None)
    figures, saved = run()
    assert len(saved) == 3
    assert [it["loss"] for it in saved.values()] == [it["loss"] for it in figures.values()]
    assert "Traceback" in capsys.readouterr().err


def test_the_best_adam_by_steps_and_the_best_by_seconds_both_stand_out():
    losses = {"K-BFGS": (1, 1), "Adam 1": (math.nan, math.nan), "Adam 2": (5, 4), "Adam 3": (6, 3)}
    figures = {label: {"loss": a, "loss_in_equal_time": b} for label, (a, b) in losses.items()}
    assert kbfgs._beaten_adams(figures) == ("Adam 1",)
