"""The benchmark: `python -m bench --help` runs it, and `bench.registry` shows how to add to it."""

import importlib.util
import sys
from pathlib import Path

# A machine with a card may have no network, and so a checkout with nothing installed from it.
if importlib.util.find_spec("fastopt_kernels") is None:
    sys.path.append(str(Path(__file__).resolve().parents[1] / "kernels"))
