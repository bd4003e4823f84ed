import os
import subprocess
import sys
import textwrap


def run_script(*parts, cwd=None, **environment):
    """Run pieces of code in a new interpreter, which must end cleanly, and return its output."""
    result = subprocess.run(
        [sys.executable, "-c", "\n".join(map(textwrap.dedent, parts))],
        env={**os.environ, **environment},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()
