"""What the tests of the sampling loop share."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]


def noisy(x, rng):
    return x + rng.standard_normal(x.shape)


def noisy_parts(x, rng):
    return {"pull": x, "noise": rng.standard_normal(x.shape), "jump": rng.exponential(size=x.shape)}


def assert_same_bits(run, other):
    assert (run.steps, run.seed, list(run.parts)) == (other.steps, other.seed, list(other.parts))
    for name in (
        "x",
        "mean_variance",
        "norm_variance",
        "trajectory",
        "trajectory_steps",
        "samples",
    ):
        np.testing.assert_array_equal(getattr(run, name), getattr(other, name), name, strict=True)
    for name, variances in run.parts.items():
        np.testing.assert_array_equal(variances, other.parts[name], name, strict=True)


def start_script(folder, source, *arguments, **options):
    """Run this as the `__main__` of a new interpreter."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    paths = os.pathsep.join([str(ROOT), str(ROOT / "kernels"), str(ROOT / "bench")])
    return subprocess.Popen(
        [sys.executable, script, *map(str, arguments)],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": paths},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def finish(process):
    """Its output and its errors, once it has ended. It is killed if it hangs."""
    with process:
        try:
            return process.communicate(timeout=110)
        finally:
            process.kill()


def run_script(folder, source, *arguments):
    """The output of a script that must succeed."""
    process = start_script(folder, source, *arguments)
    output, errors = finish(process)
    assert process.returncode == 0, errors
    return output


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def is_running(pid):
    """Whether a process exists, and is not merely waiting to be reaped."""
    import psutil

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Tally:
    """Appends a line to a file each time that it is pickled or unpickled."""

    def __init__(self, path):
        self.path = path

    def __getstate__(self):
        self._note(self.path, "sent")
        return self.path

    def __setstate__(self, path):
        self.path = path
        self._note(path, "received")

    @staticmethod
    def _note(path, event):
        with open(path, "a") as file:
            print(event, os.getpid(), file=file)

    def pids(self, event):
        lines = map(str.split, self.path.read_text().splitlines())
        return [int(pid) for kind, pid in lines if kind == event]
