"""Threads, forks and the disk cache, each in a process of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.support.optional import need

WORK = """
import hashlib, os, numpy as np, fastopt

def work():
    arrays = np.random.default_rng(0).random((4, 270_003))
    optimizer = fastopt.YellowFin([arrays[0, :70_000], arrays[0, 70_000:]], preset="classic")
    for grad in arrays[1:]:
        optimizer.step([grad[:70_000], grad[70_000:]])
    fastopt.adam_step(*arrays, step=1)
    results = [arrays, fastopt.global_norm(arrays), *fastopt.gradient_stats(arrays)]
    return hashlib.sha256(b"".join(np.asarray(result).tobytes() for result in results)).digest()

def agrees_in_a_fork(expected):
    if (child := os.fork()) == 0:
        os._exit(work() != expected)
    return os.waitpid(child, 0)[1] == 0
"""


def run(*parts, cwd=None, **environment):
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


@pytest.mark.parametrize("layer", ["omp", "workqueue"])
def test_the_same_bits_from_any_thread_count_any_thread_and_a_fork(layer):
    script = """
        import numba, warnings
        from concurrent.futures import ThreadPoolExecutor
        warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about forking.
        expected = work()
        for count in (1, 2, 3):
            numba.set_num_threads(count)
            assert work() == expected
        with ThreadPoolExecutor(3) as pool:
            others = [pool.submit(work) for _ in range(6)]
            assert {work(), *(other.result() for other in others)} == {expected}
        assert agrees_in_a_fork(expected)
        print(numba.threading_layer())
    """
    assert run(WORK, script, NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS="3") == layer


def test_no_global_setting_changes_and_a_fork_after_pytorch_does_not_hang():
    need("torch")
    script = """
        import multiprocessing, signal, torch
        torch.set_num_threads(2)
        torch.ones(10**6).exp()
        if (child := os.fork()) == 0:
            signal.alarm(200)
            os._exit(len(work()))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        before = np.geterr()
        work()
        assert np.geterr() == before
        print(torch.get_num_threads(), multiprocessing.get_start_method(allow_none=True))
    """
    output = run(WORK, script, NUMBA_NUM_THREADS="3", PYTHONWARNINGS="ignore::DeprecationWarning")
    assert output.split() == ["32", "2", "None"]


def test_the_cache_is_hit_notices_an_edit_elsewhere_and_may_fail(tmp_path):
    header = "from fastopt_kernels.cpu.runtime import kernel\n"
    (tmp_path / "outer.py").write_text(
        f"{header}from fastopt_kernels.inner import offset\n@kernel\ndef f(x): return x + offset()"
    )
    script = """
        import fastopt_kernels
        fastopt_kernels.__path__.append(".")
        from fastopt_kernels.outer import f
    """

    def result(offset, damage=""):
        (tmp_path / "inner.py").write_text(f"{header}@kernel\ndef offset(): return {offset}")
        report = "print(f(1), f(1.5), sum(f.stats.cache_hits.values()))"
        cache = str(tmp_path / "cache")
        return run(
            script, damage, report, cwd=tmp_path, NUMBA_CACHE_DIR=cache, PYTHONDONTWRITEBYTECODE="1"
        )

    assert result(1) == "2 2.5 0"
    assert result(1) == "2 2.5 2"
    assert result(2) == "3 3.5 0"
    for entry in (tmp_path / "cache").rglob("*.nbc"):
        entry.write_bytes(entry.read_bytes()[:200])
    assert result(2) == "3 3.5 0"
    assert result(2, "import shutil; shutil.rmtree('cache'); open('cache', 'w')") == "3 3.5 0"


def test_kernels_run_where_no_folder_can_hold_a_cache(tmp_path):
    (tmp_path / "file").touch()
    script = "import fastopt; print(fastopt.global_norm([[3.0, 4.0]]))"
    nowhere = {
        "NUMBA_CACHE_DIR": str(tmp_path / "file/cache"),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    assert run(script, **nowhere) == "5.0"
