import re
import runpy
import sys
from pathlib import Path

from tests.support.optional import need

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(name, options, tmp_path, monkeypatch, capsys):
    need("matplotlib")
    picture = tmp_path / "picture.png"
    monkeypatch.setattr(sys, "argv", [name, *options, f"--output={picture}"])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert picture.read_bytes().startswith(b"\x89PNG")
    return capsys.readouterr().out


def test_cross_validation_finds_a_sparse_model_that_predicts(tmp_path, monkeypatch, capsys):
    need("sklearn")
    options = ["--strengths=8", "--folds=2"]
    text = output_of("sparse_cross_validation.py", options, tmp_path, monkeypatch, capsys)
    assert float(re.search(r"log loss, (\S+)", text)[1]) < 0.15
    assert re.search(r"Left out: \w", text)


def test_denoising_halves_the_error_with_few_levels(tmp_path, monkeypatch, capsys):
    text = output_of("denoise_image.py", ["--size=48"], tmp_path, monkeypatch, capsys)
    _, noisy, denoised = re.findall(r"(\d+) grey levels, RMS error (\S+)", text)
    assert int(denoised[0]) < int(noisy[0]) / 4
    assert float(denoised[1]) < float(noisy[1]) / 2
