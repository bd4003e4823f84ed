import runpy
from pathlib import Path

import pytest

from tests.support.optional import need

SCRIPT = Path(__file__).parents[2] / "examples" / "physics_informed.py"


def test_the_diffusivity_is_found(capsys):
    need("torch")
    runpy.run_path(str(SCRIPT))["main"](["--loss=1e-3"])
    loss, diffusivity = (line.split()[1] for line in capsys.readouterr().out.splitlines())
    assert float(loss) < 1e-3
    assert float(diffusivity.rstrip(",")) == pytest.approx(0.1, rel=0.1)
