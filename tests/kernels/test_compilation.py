"""What the kernels need of Numba and NumPy, and what it costs when that is missing."""

import pytest

from tests.support.scripts import run_script

NORM = "import fastopt; print(fastopt.global_norm([[3.0, 4.0]]))"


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
        return run_script(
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
    nowhere = {
        "NUMBA_CACHE_DIR": str(tmp_path / "file/cache"),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    assert run_script(NORM, **nowhere) == "5.0"


@pytest.mark.parametrize("name", ["_cache_file", "_impl"])
def test_a_rename_inside_numba_costs_only_the_cache(tmp_path, name):
    rename = f"""
        from numba.core.caching import Cache
        construct = Cache.__init__
        def renamed(self, function):
            construct(self, function)
            vars(self)["renamed"] = vars(self).pop({name!r})
        Cache.__init__ = renamed
    """
    assert run_script(rename, NORM, NUMBA_CACHE_DIR=str(tmp_path)) == "5.0"
    assert not list(tmp_path.rglob("*.nb?"))


EVERY_FAMILY = """
    import fastopt, numpy as np
    x, H, L = np.ones(3), np.eye(3), fastopt.LBFGS(3)
    fastopt.adam_step(x, 2 * x, 0 * x, 0 * x, step=1, lr=0.25)
    fastopt.SGD([x], lr=0.25, max_grad_norm=9).step([np.ones(3)])
    assert fastopt.bfgs_update(H, x, 2 * x) and L.update(x, 2 * x)
    lowest = fastopt.minimize(lambda z: ((z - x) @ (z - x), 2 * (z - x)), 0 * x, jac=True).x
    mean = fastopt.gradient_stats([0 * x, 2 * x]).mean
    print(np.allclose([x, H @ (2 * x), L @ (2 * x), lowest, mean], 0.5))
"""


def test_calls_work_where_numba_compiles_nothing():
    assert run_script(EVERY_FAMILY, NUMBA_DISABLE_JIT="1") == "True"


def test_calls_work_where_numpy_keeps_its_pointer_elsewhere():
    elsewhere = """
        import ctypes, numpy
        word = ctypes.c_size_t
        ctypes.c_size_t = type("Moved", (), {"from_address": lambda at: word.from_address(at + 8)})
        from fastopt_kernels import arrays
        ctypes.c_size_t = word
        assert not arrays.NUMPY_STRUCT_IS_KNOWN
    """
    assert run_script(elsewhere, EVERY_FAMILY) == "True"
