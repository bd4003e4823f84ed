"""Everything that needs a card, straight from a checkout: `python -m tests.cuda.card`.

It runs `fastopt info --check cuda`, the tests marked `gpu`, and the benchmark, which is given any
further arguments. Each runs even if an earlier one failed, unless there is no usable card.
"""

import os
import subprocess
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

ROOT = Path(__file__).resolve().parents[2]
_RUN_TESTS = "from tests.cuda.card import run_tests; raise SystemExit(run_tests('-m', 'gpu'))"
_FIND_CARD = "from tests.support.backends import why_no_card; raise SystemExit(why_no_card())"


def run_tests(*arguments):
    import pytest

    try:
        import hypothesis
    except ImportError:
        # Only the property tests need it, so the others in their modules must still run.
        # PyTorch's optimizers look up its spec when they load.
        hypothesis = MagicMock(__path__=[], __spec__=ModuleSpec("hypothesis", None))
        hypothesis.given = lambda *_, **__: pytest.mark.skip(reason="hypothesis is not installed")
        hypothesis.settings.side_effect = hypothesis.example.side_effect = _no_decoration
        for name in ("", ".strategies", ".extra", ".extra.numpy"):
            sys.modules[f"hypothesis{name}"] = hypothesis
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # The machine's plug-ins are not ours.
    return pytest.main(["--quiet", "-p", "no:cacheprovider", *arguments, "tests"])


def _no_decoration(*_, **__):
    return lambda test: test


def run_python(*arguments):
    folders = [ROOT, ROOT / "kernels", ROOT / "bench", *filter(None, [os.getenv("PYTHONPATH")])]
    path = os.pathsep.join(map(str, folders))
    # In CI a missing optional package fails its tests, but here pathos and Dask may be missing.
    environment = os.environ | {"PYTHONPATH": path, "CI": "false"}
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment).returncode


def main(bench_arguments):
    if run_python("-c", _FIND_CARD):
        return 1
    stages = {
        "self-check": ("-m", "fastopt", "info", "--check", "cuda"),
        "tests": ("-c", _RUN_TESTS),
        "benchmark": ("-m", "bench", "--device", "cuda", *bench_arguments),
    }
    statuses = {stage: run_python(*arguments) for stage, arguments in stages.items()}
    for stage, status in statuses.items():
        print(f"{stage}: {'FAILED' if status else 'passed'}")
    return int(any(statuses.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
