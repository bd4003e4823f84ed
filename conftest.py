import gc
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.support.backends"]
# These helpers import PyTorch or greenlet, so the search for doctests must pass them over.
collect_ignore = [
    "tests/interop/optim_db.py",
    "tests/interop/sharded_training.py",
    "tests/support/cuda_tensors.py",
    "tests/support/simulator.py",
]

# With PyTorch and JAX loaded, the full collections that compiling sets off take a tenth of a run.
gc.set_threshold(*gc.get_threshold()[:2], 1000)

# A shell's background job ignores Ctrl-C, which many tests send themselves.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The same examples on every run. There is no deadline, since a first call compiles.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _autograd_stays_on():
    """Blame the test that turns it off, not all those after it."""
    yield
    torch = sys.modules.get("torch")
    if torch and not torch.is_grad_enabled():
        torch.set_grad_enabled(True)
        pytest.fail("autograd was left off")
