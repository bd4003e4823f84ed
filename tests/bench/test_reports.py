import json
import math

import pytest

from fastopt_bench import markdown, results, terminal, units
from fastopt_bench.results import Verdict
from tests.bench.support import case_result, results_of
from tests.support.optional import need


def test_saved_results_are_strict_json_and_load_unchanged(tmp_path):
    case = case_result()
    case.figures["torch"]["loss"] = math.inf
    results.save(results_of(case), tmp_path / "run.json")
    json.loads((tmp_path / "run.json").read_text("utf-8"), parse_constant=pytest.fail)
    assert results.load([tmp_path / "run.json"]) == results_of(case)
    assert case.figures["torch"]["loss"] == math.inf


def test_a_later_file_replaces_a_case_in_its_place(tmp_path):
    paths = [tmp_path / "all.json", tmp_path / "again.json"]
    results.save(results_of(case_result("n=1"), case_result("n=2")), paths[0])
    results.save(results_of(case_result("n=1", ours=0.5), command="again"), paths[1])
    merged = results.load(paths)
    times = [(case.case, case.figures["fastopt"]["seconds"]) for case in merged.cases]
    assert times == [("n=1", 0.5), ("n=2", 1e-3)]
    assert "- Command: `python -m bench`, `again`\n" in markdown.render(merged)


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format": 2}'])
def test_a_foreign_file_is_refused_by_name(tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(ValueError, match=r"other\.json is not a saved benchmark"):
        results.load([tmp_path / "other.json"])


def test_markdown_shows_wins_and_marks_losses():
    text = markdown.render(results_of(case_result(), case_result("n=1000", ours=4e-3)))
    assert "| `step` n=1e6 | at least 1.3× torch | 2.00× | held |" in text
    assert "| `step` n=1000 | at least 1.3× torch | 0.50× | **missed** |" in text
    assert (
        "| `step` n=1e6 | 1 ms ±3% | 28 | 50% | 1.5 kB | 250 ms | 3e-8 "
        "| torch 2 ms (2.00×)<br>generic 100 ms (100×) |"
    ) in text
    assert "torch 2 ms (**0.50×**)" in text
    assert "processor: Abacus; threads: 2" in text


def test_markdown_drops_empty_columns_and_shows_reported_figures_and_failures():
    figures = {"fastopt": {"seconds": 2.0, "turns": 1, "evaluations": 1234}}
    case = case_result(figures=figures, bytes_moved=None, verdicts=[], failures={"scipy": "..."})
    text = markdown.render(results_of(case))
    assert "| `step` n=1e6 | 2 s, evaluations 1234 | **scipy failed** |" in text
    assert "## Targets" not in text


def test_a_scaled_run_beside_the_usual_one_becomes_a_growth_table():
    grown = case_result("n=1e7", ours=0.012, usual_case="n=1e6", scale=10)
    tables, growth = markdown.render(results_of(case_result(), grown)).split("## Growth")
    assert "| `step` n=1e6 | n=1e7 | 10× | 1 ms → 12 ms | 12× |" in growth
    assert "n=1e7" not in tables
    assert "`step` n=1e7" in markdown.render(results_of(grown))
    shrunk = case_result("n=1e5", ours=2e-4, usual_case="n=1e6", scale=0.1)
    text = markdown.render(results_of(case_result(), shrunk))
    assert "| `step` n=1e5 | n=1e6 | 10× | 200 µs → 1 ms | 5.00× |" in text


def test_writing_into_a_page_keeps_its_prose(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"Before.\n{markdown.BEGIN}\nstale\n{markdown.END}\nAfter.\n")
    markdown.write(results_of(case_result()), page)
    text = page.read_text("utf-8")
    assert text.startswith("Before.\n") and text.endswith("\nAfter.\n")
    assert "## Targets" in text and "stale" not in text
    markdown.write(results_of(case_result()), page)
    assert page.read_text("utf-8") == text


def test_the_terminal_gives_every_contender_and_repeats_misses():
    lost = case_result(ours=4e-3, skipped={"optax": "jax is not installed"})
    rows = [line.split() for line in terminal.case_table(lost).splitlines()]
    assert ["torch", "2", "ms", "0.50×", "14"] in rows
    assert ["skipped", "optax:", "jax", "is", "not", "installed"] in rows
    assert terminal.summary([lost, case_result()]).splitlines() == [
        "                  time  GB/s  of limit  error  speed-up",
        "  step n=1e6  4 ms ±3%     7       12%   3e-8     0.50×  over torch",
        "  step n=1e6  1 ms ±3%    28       50%   3e-8     2.00×  over torch",
        "",
        "Targets: 1 held, 1 missed, 0 not judged.",
        "  step n=1e6: MISSED: at least 1.3× torch (0.50×)",
    ]


@pytest.mark.parametrize(
    ("seconds", "text"), [(9.996e-4, "1 ms"), (2.5e-7, "0.25 µs"), (1234.5, "1234 s"), (None, "")]
)
def test_durations_pick_their_unit_after_rounding(seconds, text):
    assert units.duration(seconds) == text


def test_the_plot_takes_the_fastest_outside_rival_and_keeps_losses(tmp_path):
    need("matplotlib")
    from fastopt_bench import plot

    won, lost = case_result(), case_result("n=1000", ours=4e-3, verdicts=[])
    won.figures["fastopt variant"] = won.figures["generic"] = {"seconds": 1e-4}
    won.figures["optax"] = {"seconds": 1.5e-3}
    training = case_result(operation="training", verdicts=[Verdict("loss at most 75", "70", True)])
    assert won.fastest_rival() == (1.5, "optax")
    assert plot.drawn_cases([won, lost, training]) == [won, lost]
    plot.draw(results_of(won, lost), tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="nothing to plot"):
        plot.draw(results_of(case_result(figures={})), tmp_path / "plot.png")
