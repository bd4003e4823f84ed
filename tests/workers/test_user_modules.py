"""Workers compute with the user's modules and settings as they are at the call."""

import importlib
import os
import sys
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest

import fastopt
from fastopt._workers import open_pool
from tests.support.cluster import local_cluster, shared_client
from tests.support.optional import need

MODEL = """
    import dataclasses, enum, functools, sqlite3
    import numpy as np
    from lab import units

    SIGMA = 1.0
    TABLE = {}
    DATABASE = sqlite3.connect(":memory:", check_same_thread=False)
    MIXED = {"database": DATABASE, "gain": 1}
    FLAT = np.zeros(6).reshape(2, 3)
    ROW = FLAT[1]
    OPTIONS = {"depth": 1}
    NOTHING = object()

    class Sign(enum.Enum):
        MINUS = -1

    @dataclasses.dataclass
    class Prior:
        mean: float = 0.0
        width = 1.0

        @staticmethod
        def depth(options=OPTIONS, *, missing=NOTHING):
            return options["depth"], missing is NOTHING

    PRIOR = Prior()

    def init():
        TABLE["filled"] = True

    def link(x):
        return x

    @functools.cache
    def through_the_cache(x):
        return x * SIGMA

    def report(x):
        from .late import VALUE
        import lab_settings

        FLAT[...] = x
        return {
            "global": SIGMA,
            "filled": TABLE["filled"],
            "other module": units.SCALE,
            "imported inside": (VALUE, lab_settings.VALUE),
            "unpicklable": DATABASE.execute("select 7").fetchone(),
            "beside an unpicklable": MIXED["gain"],
            "view": ROW.tolist(),
            "class": (Prior.width, PRIOR.mean, Prior.depth(), Sign.MINUS.value),
            "replaced": link(x),
            "cached": through_the_cache(x),
        }
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a module into a folder on the path, and gives it as imported or reloaded."""
    need("pathos")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "lab").mkdir()

    def write(name, source):
        (tmp_path / f"{name.replace('.', '/')}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        if name in sys.modules:
            return importlib.reload(sys.modules[name])
        return importlib.import_module(name)

    yield write
    for name in [name for name in sys.modules if name.partition(".")[0] in ("lab", "lab_settings")]:
        del sys.modules[name]


@pytest.fixture(params=["processes", "dask"])
def workers(request):
    need("pathos")
    return 2 if request.param == "processes" else shared_client()


def on(workers, task, message=None):
    with open_pool(workers, task) as pool:
        (result,) = pool.map([message])
    return result


def test_everything_that_was_changed_since_the_import_arrives(write, workers):
    units, late = write("lab.units", "SCALE = 1"), write("lab.late", "VALUE = 1")
    settings, model = write("lab_settings", "VALUE = 1"), write("lab.model", MODEL)
    write("lab.unrelated", "import os\nassert os.getpid() == " + str(os.getpid()))
    model.init()
    model.SIGMA, units.SCALE, late.VALUE, settings.VALUE = 3.0, 4, 5, 6
    model.MIXED["gain"], model.OPTIONS["depth"], model.Prior.width, model.PRIOR.mean = 8, 9, 10, 11
    model.link = lambda x: -x
    assert on(workers, model.report, 2.0) == {
        "global": 3.0,
        "filled": True,
        "other module": 4,
        "imported inside": (5, 6),
        "unpicklable": (7,),
        "beside an unpicklable": 8,
        "view": [2.0, 2.0, 2.0],
        "class": (10, 11, (9, True), -1),
        "replaced": -2.0,
        "cached": 6.0,
    }
    assert need("cloudpickle").list_registry_pickle_by_value() == set()


def test_the_variance_follows_a_modules_variable(write, workers):
    model = write("lab.model", "SIGMA = 1\ndef grad(x, rng): return SIGMA * rng.normal(size=3)")
    model.SIGMA = 3
    run = fastopt.stochastic_adam(model.grad, [0] * 3, 2, n_samples=500, seed=0, workers=workers)
    assert run.mean_variance == pytest.approx(9, rel=0.15)


STAYS_BEHIND = {
    "installed package": """
        import calendar
        def change(): calendar.setfirstweekday(2)
        def sigma(): return 1 + calendar.firstweekday()
    """,
    "cache": """
        import functools
        SIGMA = 3
        @functools.cache
        def sigma(): return SIGMA
        def change():
            global SIGMA
            SIGMA = sigma() - 2
    """,
    "connection": """
        import sqlite3
        DATABASE = sqlite3.connect(":memory:", check_same_thread=False)
        def change(): DATABASE.execute("pragma user_version = 2")
        def sigma(): return 1 + DATABASE.execute("pragma user_version").fetchone()[0]
    """,
}


@pytest.mark.parametrize("source", STAYS_BEHIND.values(), ids=STAYS_BEHIND)
def test_a_change_that_workers_cannot_get_is_refused(write, source, monkeypatch):
    monkeypatch.setattr("calendar.c._firstweekday", 0)
    model = write("lab.model", source)
    model.change()

    def grad(x, rng):
        return model.sigma() * rng.normal(size=3)

    options = {"n_samples": 4, "workers": shared_client()}
    with pytest.raises(ValueError, match="grad gives other samples on a worker than here"):
        fastopt.stochastic_adam(grad, [0] * 3, 2, **options)
    with pytest.raises(ValueError, match="estimator 'g' gives other samples on a worker"):
        fastopt.studies.compare({"g": grad}, [0] * 3, 2, **options)


def test_compat_adam_runs_here_what_workers_would_get_wrong(write):
    model = write("lab.model", STAYS_BEHIND["connection"])
    model.change()
    history = fastopt.compat.adam(lambda _: [model.sigma()], [0.0], 2, sample_n_var=2)
    assert np.ravel([samples for *_, samples in history]).tolist() == [3] * 4


def test_a_function_may_open_things_as_it_runs_or_run_only_on_workers():
    held, here = {}, os.getpid()

    def opens(x, rng):
        return x * next(held.setdefault("twos", (2 for _ in iter(int, 1))))

    def remote(x, rng):
        assert os.getpid() != here
        return x

    for grad in (opens, opens, remote):
        assert fastopt.stochastic_adam(grad, [1], 2, n_samples=2, workers=shared_client()).steps


def test_an_object_that_the_task_and_a_module_both_hold_stays_one(write):
    model = write("lab.model", "BOX = []\ndef read(): return BOX")
    box = model.BOX
    assert on(shared_client(), lambda x: box.append(x) or model.read(), 5) == [5]


def test_a_warm_cluster_follows_each_change_and_keeps_nothing(write, tmp_path):
    client = shared_client()

    def traces():
        return client.run(lambda: (sys.path, [name for name in sys.modules if "lab." in name]))

    before = traces()
    model = write("lab.model", "SIGMA = 1\ndef f(x): return SIGMA * x")
    assert on(client, model.f, 2) == 2
    model.SIGMA = 3
    assert on(client, model.f, 2) == 6
    write("lab.model", "SIGMA = 4\ndef f(x): return SIGMA + x")
    assert on(client, model.f, 2) == 6
    model.SIGMA = 5

    def imports_inside(x):
        import lab.model

        return lab.model.f(x)

    for edit in ("SIGMA = 4\ndef f(x): return 'edited, but not reloaded'", "def f(:"):
        (tmp_path / "lab" / "model.py").write_text(edit)
        assert on(client, model.f, 2) == on(client, imports_inside, 2) == 7
    assert traces() == before
    assert need("cloudpickle").list_registry_pickle_by_value() == set()


def test_a_worker_with_another_version_of_a_file_says_so(write, tmp_path):
    model = write("lab.model", "def f(x): return x")
    with open_pool(shared_client(), model.f) as pool:
        (tmp_path / "lab" / "model.py").write_text("def f(x): return -x")
        with pytest.raises(fastopt.SamplingError, match=r"model\.py differs from the caller's"):
            list(pool.map([1]))


def test_a_module_that_only_a_compiled_function_uses_arrives(write):
    settings = write("lab_settings", "SIGMA = 1")
    settings.SIGMA = 3
    scaled = need("numba").njit(eval("lambda x: config.SIGMA * x", {"config": settings}))
    assert on(shared_client(), scaled, 2) == 6


def test_a_module_that_merely_shares_an_attributes_name_is_not_loaded(write):
    write("lab_settings", f"import os\nassert os.getpid() == {os.getpid()}")
    assert on(shared_client(), lambda x: x.lab_settings, SimpleNamespace(lab_settings=1)) == 1


def test_a_function_that_init_defines_arrives(write):
    model = write("lab.model", "def init(scale):\n global f\n def f(x): return scale * x")
    model.init(3)
    assert on(shared_client(), model.f, 2) == 6


def test_each_thread_of_a_worker_has_its_own_module(write):
    source = """
        import time
        SCRATCH = [None]

        def f(x):
            SCRATCH[0] = x
            time.sleep(0.02)
            return SCRATCH[0]
    """
    model = write("lab.model", source)
    with local_cluster(1, threads_per_worker=3) as client, open_pool(client, model.f) as pool:
        assert list(pool.map(range(9))) == list(range(9))


def test_numpys_settings_arrive_and_are_put_back():
    def settings(_):
        return np.geterr()["divide"]

    client = shared_client()
    with np.errstate(divide="raise"):
        assert on(client, settings) == "raise"
    after = client.map(settings, range(8), pure=False)
    assert set(client.gather(after)) == {"warn"}


def test_pytorch_and_jax_compute_as_they_do_here_and_their_settings_are_put_back(write):
    torch, jax = need("torch"), need("jax")
    source = """
        import dataclasses, functools, jax, numba, torch
        SIGMA = 1.0
        FLAT = torch.zeros(4)
        TAIL = FLAT[2:]
        PARTED = FLAT[:1]
        PARTED.data = torch.ones(1)

        @jax.tree_util.register_dataclass
        @dataclasses.dataclass
        class Registered:
            x: float

        @jax.jit
        def jitted(tree):
            return SIGMA * tree.x

        @numba.njit
        def compiled(x):
            return SIGMA * x

        class Scaled(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                return SIGMA * x

        @functools.singledispatch
        def dispatched(x):
            return 0

        dispatched.register(float, lambda x: SIGMA * x)

        def settings():
            ones = torch.ones(1, 1, dtype=torch.float32)
            dtypes = torch.ones(1).dtype, (ones @ ones).dtype, jax.dtypes.canonicalize_dtype(float)
            return *map(str, dtypes), torch.is_grad_enabled()

        def report(x):
            FLAT.fill_(SIGMA * x)
            results = jitted(Registered(x)), compiled(x), Scaled.apply(torch.tensor(x))
            return set(map(float, (*results, dispatched(x), TAIL[0], 6 * PARTED))), settings()
    """
    model, x64 = write("lab.model", source), jax.config.jax_enable_x64
    model.SIGMA = 3.0
    with local_cluster(1) as client:
        torch.set_default_dtype(torch.float64)
        jax.config.update("jax_enable_x64", True)
        try:
            with torch.no_grad(), torch.autocast("cpu", torch.float16):
                results, settings = on(client, model.report, 2.0)
        finally:
            torch.set_default_dtype(torch.float32)
            jax.config.update("jax_enable_x64", x64)
        assert (results, settings) == ({6}, ("torch.float64", "torch.float16", "float64", False))
        after = client.submit(model.settings).result()
        assert after == ("torch.float32", "torch.float32", "float32", True)
