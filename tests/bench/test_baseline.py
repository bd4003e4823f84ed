from fastopt_bench.registry import BASELINE, discover
from fastopt_bench.runner import Plan, run_case
from fastopt_bench.timing import Effort


def against(tmp_path, source):
    """Race `gradient_stats` against a checkout of a package that has only this source."""
    (tmp_path / "fastopt").mkdir()
    (tmp_path / "fastopt" / "__init__.py").write_text(source)
    operation = discover()["gradient_stats"]
    plan = Plan(rivals=False, effort=Effort(1, 1, 0.001), baseline=tmp_path)
    return run_case(operation, operation.cases[0], plan)


def test_the_other_checkouts_code_is_timed_and_judged(tmp_path):
    source = """
import time, unittest.mock
def gradient_stats(samples):
    time.sleep(0.05)
    return unittest.mock.Mock()
"""
    result = against(tmp_path, source)
    assert not result.failures
    assert result.figures[BASELINE]["seconds"] >= 0.05
    assert [verdict.target for verdict in result.verdicts] == [f"time at most 1.05× {BASELINE}"]


def test_a_checkout_that_lacks_the_call_fails_with_its_own_error(tmp_path):
    result = against(tmp_path, "")
    assert "has no attribute 'gradient_stats'" in result.failures[BASELINE]
    assert "fastopt" in result.figures
