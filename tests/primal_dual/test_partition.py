"""Partitioned solves, on real Dask clusters of several processes on loopback."""

import os
import signal
import threading
import time

import numpy as np
import pytest
import scipy.sparse

import fastopt
from fastopt import SolverStatus, primal_dual
from fastopt._workers.actors import Actors
from fastopt.primal_dual.partition.layout import split
from tests.primal_dual import problems
from tests.support.backends import activated
from tests.support.cluster import local_cluster, worker_pids
from tests.support.optional import need


def shortened(reference):
    """With three rows, ‖A‖ is found in four steps, which spares most exchanges of a short solve."""
    short = reference.by("restarted")
    short.A, short.b = 8 * reference.A[:3], reference.b[:3]
    return short


LASSO, OVERLAP, LATENT, FUSED, LOGISTIC = map(shortened, problems.REFERENCES)


@pytest.fixture(scope="module")
def client():
    """Three workers, so that one has two neighbours. The last two tests kill one each."""
    with local_cluster(3) as client:
        yield client


def assert_same(found, expected, tolerance=1e-10):
    assert (found.nit, found.status, found.method) == (
        expected.nit,
        expected.status,
        expected.method,
    )
    for name in ("x", "dual") + (("latent",) if expected.latent is not None else ()):
        array = getattr(expected, name)
        np.testing.assert_allclose(getattr(found, name), array, atol=tolerance, strict=True)
    np.testing.assert_allclose(found.history.fun, expected.history.fun, rtol=1e-12)
    np.testing.assert_allclose(found.history.error, expected.history.error, atol=1e-10)
    assert found.zero_blocks.tolist() == expected.zero_blocks.tolist()


def wait_until_clean(client):
    def leftovers(dask_worker):
        threads = [thread for thread in threading.enumerate() if thread.name == "fastopt-part"]
        return len(threads) + len(dask_worker.state.actors) + len(dask_worker.data)

    deadline = time.monotonic() + 30
    while any(client.run(leftovers).values()):
        assert time.monotonic() < deadline, "a worker still holds a part"
        time.sleep(0.05)


def test_cuts_are_even_and_only_crossing_blocks_borrow():
    edges = [(9, 8), (0, 1), (3, 4), (5, 6), (9, 4), (2, 4)]
    parts = split(primal_dual.GraphFusedLasso(1, edges, l1_weight=1)._structure(10), 10, 3)
    assert [part.columns.indices.tolist() for part in parts] == [[0, 1, 2, 3], [4, 5, 6], [7, 8, 9]]
    assert [part.halo.ghosts.tolist() for part in parts] == [[4], [], [4]]
    assert {k: places.tolist() for k, places in parts[1].halo.lends.items()} == {0: [0], 2: [0]}
    assert [part.halo for part in split(primal_dual.L1(1)._structure(10), 10, 3)] == [None] * 3


def test_a_whole_solve_matches(client):
    reference = problems.LOGISTIC.by("restarted")
    expected = reference.solve(tol=1e-3)  # First, so that the workers find the kernels compiled.
    found = reference.solve(workers=client, tol=1e-3)
    assert found.success
    assert_same(found, expected)
    assert found.zero_blocks.tolist() == reference.zero_blocks
    wait_until_clean(client)


@pytest.mark.parametrize(
    ("reference", "keywords"),
    [
        (FUSED, {"method": "restarted"}),
        (LATENT, {"method": "nested"}),
        (OVERLAP, {"method": "fb", "kappa": -0.5, "average": True}),
        (LASSO, {"method": "fbf"}),
        (LATENT, {"method": "fb", "intercept": True}),
        (OVERLAP, {"method": "accelerated", "preset": "midpoint", "bounded": False}),
        (LOGISTIC, {"method": "stochastic", "seed": 0, "keep": 0.6, "penalty_keep": 0.7}),
        (OVERLAP, {"method": "stochastic", "seed": 0, "mask": "elements", "penalty_keep": 0.7}),
    ],
    ids=lambda value: getattr(value, "name", None) or value["method"],
)
def test_every_method_takes_the_same_steps(client, reference, keywords):
    steps = 12 if keywords["method"] == "restarted" else 4  # Enough to pass a restart.
    keywords = {"maxiter": steps, "warm_start": reference.solve(maxiter=3), **keywords}
    expected = reference.solve(**keywords)
    assert expected.nit == steps
    assert abs(expected.x - keywords["warm_start"].x).max() > 1e-6
    assert_same(reference.solve(workers=client, **keywords), expected)


@pytest.mark.parametrize(
    ("p", "penalty"),
    [
        (2, primal_dual.L1(3)),  # A worker with no variables.
        (6, primal_dual.GroupLasso(3, [range(6)])),  # Two workers with no rows.
        (6, primal_dual.LatentGroupLasso(3, [[5, 0], [4, 0, 2]])),
        (6, primal_dual.GraphFusedLasso(3, [(0, 2), (5, 2), (1, 2)], l1_weight=0.5)),
        (6, primal_dual.GraphFusedLasso(3, [])),
    ],
    ids=repr,
)
def test_empty_blocks_and_shared_variables(client, p, penalty):
    arguments = LASSO.A[:, :p], LASSO.b, penalty
    found = primal_dual.solve(*arguments, method="restarted", maxiter=4, workers=client)
    assert found.nit == 4
    assert_same(found, primal_dual.solve(*arguments, method="restarted", maxiter=4))


def test_sparse_blocks_on_the_generic_back_end(client):
    A = scipy.sparse.csc_array(np.where(abs(OVERLAP.A) > 8, OVERLAP.A, 0))
    with fastopt.use_backend("generic"):
        assert_same(OVERLAP.solve(A, maxiter=5, workers=client), OVERLAP.solve(A, maxiter=5))


@pytest.mark.parametrize("kind", ["float32", "sparse", "narrow"])
def test_a_dask_array_is_built_on_the_workers_alone(client, kind):
    da = need("dask.array")
    A = LASSO.A[:, :2] if kind == "narrow" else LASSO.A.astype("float32")
    convert = scipy.sparse.csr_array if kind == "sparse" else np.asarray
    here = os.getpid()

    def load(chunk):
        assert os.getpid() != here
        return convert(chunk)

    lazy = da.from_array(A, chunks=(2, 17)).map_blocks(load, meta=convert(A[:0, :0]))
    expected = LASSO.solve(A, maxiter=5)
    found = LASSO.solve(lazy, da.from_array(LASSO.b), maxiter=5, workers=client)
    assert_same(found, expected, tolerance=1e-6)
    with pytest.raises(ValueError, match="pass its Client as workers"):
        LASSO.solve(lazy)


@pytest.mark.parametrize(
    ("reference", "kind"),
    [(problems.LASSO, "array"), (problems.LATENT, "dask"), (problems.FUSED, "sparse")],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_default_method_and_its_path_match(client, reference, kind):
    A = reference.A * (abs(reference.A) > 0.5)
    A[:, 1] += 1e9
    there = A
    if kind != "array":
        there = need("dask.array").from_array(A, chunks=(-1, 17))
    if kind == "sparse":
        there = there.map_blocks(scipy.sparse.csr_array, meta=scipy.sparse.csr_array((0, 0)))
    found, expected = (
        primal_dual.path(X, reference.b, reference.penalty, n_lams=3, intercept=True, workers=w)
        for X, w in [(there, client), (A, None)]
    )
    for one, other in zip(found, expected, strict=True):
        assert one.success
        assert (one.lam, one.fun) == pytest.approx((other.lam, other.fun))
        assert one.zero_blocks.tolist() == other.zero_blocks.tolist()
    wait_until_clean(client)


@pytest.mark.parametrize("shape", [(40_000, 2), (300, 240)], ids=str)
def test_the_default_method_on_columns_that_stay_on_the_workers(client, shape):
    rng = np.random.default_rng(0)
    A, b = rng.standard_normal(shape) + 3, rng.standard_normal(shape[0])
    found, expected = (
        primal_dual.solve(A, b, primal_dual.L1(1), intercept=True, workers=workers)
        for workers in (client, None)
    )
    assert found.success
    np.testing.assert_allclose(found.x, expected.x, atol=1e-7)
    A[2, 1] = np.nan
    with pytest.raises(ValueError, match=r"A\[2, 1\] is nan"):
        primal_dual.solve(A, b, primal_dual.L1(1), workers=client)
    wait_until_clean(client)


def test_a_step_sends_only_n_vectors_and_boundary_values(client, monkeypatch):
    resume, sizes = Actors.resume, {"add": [], "swap": [], "report": [], "done": []}

    def spy(crew, replies):
        messages = resume(crew, replies)
        for kind, content in messages:
            arrays = {"add": lambda c: [c], "swap": dict.values}.get(kind, lambda c: [])(content)
            sizes[kind].append(sum(array.size for array in arrays))
        return messages

    monkeypatch.setattr(Actors, "resume", spy)
    A, p = np.random.default_rng(0).standard_normal((7, 3000)), 3000
    chain = primal_dual.GroupLasso(1, [(i, i + 1) for i in range(p - 1)])
    primal_dual.solve(A, A[:, 0], chain, method="restarted", maxiter=9, workers=client)
    assert (max(sizes["add"]), max(sizes["swap"])) == (7, 1)
    assert len(sizes["report"]) == 3 * 2


def test_the_callback_runs_here_and_can_stop(client):
    states = []

    def stop(state):
        states.append(state)
        if state.step == 4:
            raise StopIteration

    result = LASSO.solve(workers=client, callback=stop)
    assert (result.status, result.nit, len(states)) == (SolverStatus.STOPPED, 4, 4)
    np.testing.assert_allclose(states[1].x, LASSO.solve(maxiter=2).x, atol=1e-12)


def test_errors_come_home_and_leave_nothing_behind(client):
    A = LASSO.A.copy()
    A[2, 45] = np.nan
    with pytest.raises(ValueError, match=r"A\[2, 45\] is nan"):
        LASSO.solve(A, workers=client)
    with pytest.raises(ValueError, match="breaks the convergence condition"):
        LASSO.solve(workers=client, method="fb", tau=1.0)

    def interrupt(state):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        LASSO.solve(workers=client, callback=interrupt)

    def unreadable(chunk):
        raise FileNotFoundError("no such block")

    lazy = need("dask.array").from_array(LASSO.A).map_blocks(unreadable, meta=LASSO.A)
    with pytest.raises(FileNotFoundError, match="no such block"):
        LASSO.solve(lazy, workers=client)
    wait_until_clean(client)


def test_blocks_may_be_device_arrays(client):
    def enter(dask_worker):
        # The back end travels with each block. Chosen here, it could not be undone in a later call.
        from tests.support.emulator import on_strict_arrays

        dask_worker.stand_in = on_strict_arrays()
        dask_worker.stand_in.__enter__()

    def upload(chunk):
        from fastopt_kernels.arrays import device_module

        return device_module().asarray(chunk)

    lazy = need("dask.array").from_array(OVERLAP.A, chunks=(-1, OVERLAP.p // 3))
    client.run(enter)
    try:
        with activated("cuda-generic") as backend:
            chunks = lazy.map_blocks(upload, meta=lazy)
            from_chunks = OVERLAP.solve(chunks, maxiter=5, workers=client).x
            A, b = backend.array(OVERLAP.A), backend.array(OVERLAP.b)
            x = backend.host(OVERLAP.solve(A, b, maxiter=5, workers=client).x)
            default = OVERLAP.solve(chunks, method="auto", intercept=True, workers=client)
    finally:
        client.run(lambda dask_worker: dask_worker.stand_in.__exit__(None, None, None))
    np.testing.assert_allclose([x, from_chunks], [OVERLAP.solve(maxiter=5).x] * 2, atol=1e-12)
    assert default.fun == pytest.approx(OVERLAP.solve(method="auto", intercept=True).fun)


def test_a_lost_worker_is_an_error_with_the_last_check(client):
    address, pid = sorted(worker_pids(client).items())[1]

    def kill(state):
        if state.step == 3:
            os.kill(pid, signal.SIGKILL)

    with pytest.raises(primal_dual.WorkerLostError, match=address) as caught:
        OVERLAP.solve(workers=client, callback=kill, check_every=2)
    partial = caught.value.partial
    assert partial.step == 2
    np.testing.assert_allclose(partial.x, OVERLAP.solve(maxiter=2).x, atol=1e-12)
    wait_until_clean(client)
    resumed = OVERLAP.solve(workers=client, warm_start=partial, maxiter=3)
    assert_same(resumed, OVERLAP.solve(warm_start=partial, maxiter=3))


def test_the_default_method_reports_a_lost_worker_too(client):
    address, pid = max(worker_pids(client).items())

    def kill(state):
        if state.step == 2:
            os.kill(pid, signal.SIGKILL)

    A = np.random.default_rng(0).standard_normal((3_000, 50))
    task = A, A[:, :9].sum(axis=1), primal_dual.L1(9)
    with pytest.raises(primal_dual.WorkerLostError, match=address) as caught:
        primal_dual.solve(*task, workers=client, callback=kill, check_every=2)
    assert caught.value.partial.step == 2
    assert primal_dual.solve(*task, workers=client, warm_start=caught.value.partial).success
