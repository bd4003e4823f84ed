"""What a caller may do to an optimizer's arrays between steps, or to the optimizer during one."""

import copy
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastopt
from fastopt._intake import snapshot
from tests.first_order.rules import CLASS_NAMES
from tests.support.backends import only
from tests.support.interrupts import interrupted
from tests.support.pickles import with_read_only_buffers

every_class = pytest.mark.parametrize("make", [getattr(fastopt, name) for name in CLASS_NAMES])
both_kinds = pytest.mark.parametrize("make", [fastopt.Adam, fastopt.YellowFin])


@only("cpu", "cuda-generic")
@every_class
@pytest.mark.parametrize("collect", [list, lambda arrays: dict(enumerate(arrays))])
def test_an_array_put_in_anothers_place_is_stepped(backend, make, collect):
    params, twins = (collect([backend.array([1.0, 2.0]) for _ in range(2)]) for _ in range(2))
    optimizer, twin = make(params), make(twins)
    for grad in ([3, -1], [1, 2], [-2, 1]):
        replaced = params[1]
        params[1] = replaced / 2
        twins[1] /= 2
        before = backend.host(replaced)
        optimizer.step(collect([grad, grad]))
        twin.step(collect([grad, grad]))
        np.testing.assert_array_equal(backend.host(replaced), before)
    np.testing.assert_array_equal(backend.host(params[1]), backend.host(twins[1]))


@both_kinds
@pytest.mark.parametrize("reads_structs", [True, False])
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda p: p["w"].resize(2, refcheck=False), ValueError, r"shape \(2,\), as params"),
        (lambda p: p["w"].resize((3, 2), refcheck=False), ValueError, r"shape \(3, 2\), as params"),
        (lambda p: p["w"].setflags(write=False), ValueError, r"params\['w'\] is read-only"),
        (lambda p: p.update(w=p["w"].astype("f4")), TypeError, "dtype float32, as params"),
        (lambda p: p.update(w=p["b"]), ValueError, "overlaps"),
        (lambda p: p.update(w=[1.0]), TypeError, "must be an array"),
        (lambda p: p.pop("w"), ValueError, "params has lost an entry"),
    ],
)
def test_a_parameter_that_no_longer_fits_is_refused(
    make, reads_structs, spoil, error, message, monkeypatch
):
    monkeypatch.setattr(snapshot, "NUMPY_STRUCT_IS_KNOWN", reads_structs)
    params, grads = ({key: np.ones((2, 3)) for key in "bw"} for _ in range(2))
    optimizer = make(params)
    optimizer.step(grads)
    spoil(params)
    before = copy.deepcopy((params, optimizer.state_dict()))
    with pytest.raises(error, match=message):
        optimizer.step(grads)
    np.testing.assert_equal((params, optimizer.state_dict()), before)


def test_a_list_may_grow_at_its_end_but_not_shift_its_parameters():
    params = [np.ones(1)]
    optimizer = fastopt.SGD(params, lr=0.5)
    params.append(np.ones(1))
    optimizer.step([[1]])
    params.insert(0, np.ones(1))
    with pytest.raises(ValueError, match="changed places"):
        optimizer.step([[1]])
    np.testing.assert_equal(params, [[1], [0.5], [1]])


def test_a_parameter_without_slots_is_followed_when_it_is_resized():
    x = np.ones(1_000_000)
    optimizer = fastopt.SGD(x, lr=0.5)
    optimizer.step(np.ones_like(x))
    x.resize(3, refcheck=False)
    optimizer.step([1, 2, 3])
    assert x.tolist() == [0, -0.5, -1]


@only("generic", "cpu")
@both_kinds
def test_ctrl_c_leaves_a_step_whole_or_not_taken(backend, make):
    grads = [np.ones(2, "float32"), np.ones(2)]

    def started():
        params = copy.deepcopy(grads)
        optimizer = make(params)
        optimizer.step(grads)
        return params, optimizer

    def seen(params, optimizer):
        return repr(([param.tolist() for param in params], optimizer.state_dict()))

    pair = started()
    whole = [seen(*pair)]
    pair[1].step(grads)
    whole.append(seen(*pair))
    outcomes = set()
    for moment in itertools.count(0, 7):
        params, optimizer = started()
        if not interrupted(lambda: optimizer.step(grads), moment):  # noqa: B023
            break
        outcomes.add(whole.index(seen(params, optimizer)))
    assert outcomes == {0, 1}


def test_ctrl_c_leaves_all_arrays_clipped_or_none():
    # Compile first, or each of the compiler's calls would be interrupted in turn.
    fastopt.clip_by_global_norm([np.ones(1, "float32"), np.ones(1)], 1.0)
    outcomes = set()
    for moment in itertools.count():
        arrays = [np.array([3], "float32"), np.array([4.0])]
        if not interrupted(lambda: fastopt.clip_by_global_norm(arrays, 2.5), moment):  # noqa: B023
            break
        outcomes.add((arrays[0].item(), arrays[1].item()))
    assert outcomes == {(3, 4), (1.5, 2)}


@every_class
def test_threads_that_share_an_optimizer_lose_no_step(make):
    x, twin_x, grad = np.ones((3, 20_000))
    optimizer, twin = make(x), make(twin_x)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(optimizer.step, [grad] * 200))
    for _ in range(200):
        twin.step(grad)
    np.testing.assert_equal((x, optimizer.state_dict()), (twin_x, twin.state_dict()))


@every_class
def test_a_copy_with_read_only_buffers_goes_on_once_its_parameters_are_writable(make):
    params = [np.ones(3)]
    optimizer = make(params)
    optimizer.step([[1, 2, 3]])
    twins, twin = with_read_only_buffers((params, optimizer))
    with pytest.raises(ValueError, match=r"params\[0\] is read-only"):
        twin.step([[3, 2, 1]])
    twins[0] = twins[0].copy()
    twin.step([[3, 2, 1]])
    optimizer.step([[3, 2, 1]])
    np.testing.assert_array_equal(twins, params)
