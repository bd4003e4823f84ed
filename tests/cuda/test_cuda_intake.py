"""Device arrays of CuPy, PyTorch and other libraries, and the order of their streams."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import fastopt
from fastopt._intake import Call, device_memory, streams
from fastopt_kernels.dtypes import BFLOAT16
from tests.support import strict_cupy
from tests.support.backends import capturing, only
from tests.support.optional import need
from tests.support.strict_cupy.activity import activity

TORCH_STREAM = 0x70C0


@pytest.fixture
def cuda_tensor(monkeypatch):
    """Makes tensors that claim to be on a card, whose current stream is `TORCH_STREAM`."""
    torch = need("torch")
    monkeypatch.setattr(activity, "joins", [])
    with need("tests.support.cuda_tensors").imitated():
        assert torch.cuda.current_stream(0).cuda_stream == TORCH_STREAM
        yield lambda values: torch.tensor(values, device="cuda")


def with_interface(array, **changes):
    """An object with only `__cuda_array_interface__`, over an array of the back end."""
    interface = {
        "version": 3,
        "data": (array.data.ptr, False),
        "shape": array.shape,
        "strides": None if array.flags.c_contiguous else array.strides,
        "typestr": array.dtype.str,
    }
    return SimpleNamespace(__cuda_array_interface__=interface | changes, owner=array)


@only("cuda-forwards")
def test_tensors_are_stepped_in_place_on_pytorchs_stream(backend, cuda_tensor):
    param = cuda_tensor([1.0, 2.0]).requires_grad_()
    version = param._version
    with backend.expect(streams={TORCH_STREAM}, launches=1, waits=0, uploads=0):
        fastopt.sgd_step(param, cuda_tensor([2.0, 2.0]), lr=0.5)
    assert param.tolist() == [0.0, 1.0]
    assert param._version > version
    assert activity.joins == []
    assert backend.xp.cuda.get_current_stream().ptr == 0


@only("cuda-forwards")
def test_results_come_back_as_tensors(backend, cuda_tensor):
    mean = fastopt.gradient_stats(cuda_tensor([[1.0], [3.0]])).mean
    assert isinstance(mean, need("torch").Tensor)
    assert mean.tolist() == [2.0]


@only("cuda-forwards")
@pytest.mark.parametrize("tensor_leads", [True, False])
def test_the_other_librarys_stream_is_joined_before_and_after(backend, cuda_tensor, tensor_leads):
    arrays = [cuda_tensor([1.0]), backend.array([1.0], "float32")]
    ours, theirs = TORCH_STREAM, 0
    if not tensor_leads:
        arrays, ours, theirs = arrays[::-1], theirs, ours
    launches = len(activity.launches)
    with backend.expect(streams={ours}, waits=0):
        fastopt.sgd_step(*arrays, lr=0.5)
    assert activity.joins == [(theirs, ours, launches), (ours, theirs, launches + 1)]


@only("cuda-forwards")
def test_a_shared_stream_needs_no_events(backend, cuda_tensor):
    need("torch").cuda.current_stream(0).cuda_stream = 0
    fastopt.sgd_step(cuda_tensor([1.0]), backend.array([1.0], "float32"), lr=0.5)
    assert activity.joins == []


@only("cuda-forwards")
def test_a_refused_call_restores_the_stream(backend, cuda_tensor):
    with pytest.raises(ValueError, match="grad is on the host, but param is on cuda:0"):
        fastopt.sgd_step(cuda_tensor([1.0]), np.ones(1, "float32"), lr=0.5)
    assert backend.xp.cuda.get_current_stream().ptr == 0


@only("cuda-forwards")
def test_a_call_on_tensors_keeps_the_stream_that_use_chose(backend, cuda_tensor):
    cuda = backend.xp.cuda
    chosen = cuda.Stream().use()
    try:
        fastopt.sgd_step(cuda_tensor([1.0]), cuda_tensor([1.0]), lr=0.5)
        assert cuda.get_current_stream() is chosen
    finally:
        cuda.Stream.null.use()


@only("cuda-forwards")
def test_a_callbacks_own_stream_does_not_take_the_call_off_pytorchs(backend, cuda_tensor):
    with Call(x=cuda_tensor([1.0])):
        with backend.xp.cuda.Stream():
            pass
        assert backend.xp.cuda.get_current_stream().ptr == TORCH_STREAM


@only("cuda-forwards")
def test_every_step_joins_the_stream_of_a_parameter_of_the_other_library(backend, cuda_tensor):
    optimizer = fastopt.SGD([backend.array([1.0], "float32"), cuda_tensor([1.0])], lr=0.5)
    grads = [backend.array([1.0], "float32") for _ in range(2)]
    for _ in range(3):
        activity.joins.clear()
        optimizer.step(grads)
        assert [join[:2] for join in activity.joins] == [(TORCH_STREAM, 0), (0, TORCH_STREAM)]


@only("cuda-generic", "cuda-forwards", "cuda-card")
def test_a_step_is_refused_during_graph_capture(backend):
    x, g, m, v, other = (backend.array([1.0], "float32") for _ in range(5))
    one, two = fastopt.Adam(x), fastopt.Adam([x, other])
    steps = [
        lambda: fastopt.adam_step(x, g, m, v, step=1),
        lambda: one.step(g),
        lambda: two.step([g, g]),
    ]
    for step in steps * 3:  # Later steps take shorter paths.
        step()
    before = backend.host(x)
    for step in steps:
        with capturing(backend.xp), pytest.raises(RuntimeError, match="CUDA graph capture"):
            step()
    assert (backend.host(x), one.steps, two.steps) == (before, 3, 3)


@only("cuda-forwards")
@pytest.mark.parametrize("tensor_leads", [True, False])
def test_a_capture_by_pytorch_is_refused_too(backend, cuda_tensor, tensor_leads):
    arrays = [cuda_tensor([1.0]), backend.array([1.0], "float32")][:: 1 if tensor_leads else -1]
    stream = streams._external_stream(backend.xp.cuda, TORCH_STREAM)
    stream.begin_capture()
    try:
        with pytest.raises(RuntimeError, match="CUDA graph capture"):
            fastopt.sgd_step(*arrays, lr=0.5)
    finally:
        stream.end_capture()
    assert (backend.xp.cuda.get_current_stream().ptr, activity.joins) == (0, [])


@only("cuda-forwards")
@pytest.mark.parametrize("offset", [0, 4])
def test_a_tensor_that_only_wraps_others_is_refused(backend, offset):
    torch = need("torch")

    class Sharded(torch.Tensor):
        """As a DTensor is made, and on a card."""

        is_cpu, is_cuda, device, to_local = False, True, torch.device("cuda", 0), None
        __torch_function__ = torch._C._disabled_torch_function_impl
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    sharded = torch.Tensor._make_wrapper_subclass(Sharded, (4,), (1,), storage_offset=offset)
    with pytest.MonkeyPatch.context() as patch, backend.expect(launches=0):
        patch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))
        with pytest.raises(TypeError, match=r"Sharded with no memory of its own.*to_local"):
            fastopt.global_norm(sharded)
        if not offset:  # Another library may pass its capsule on, null pointer and all.
            capsule = SimpleNamespace(
                __dlpack_device__=lambda: (2, 0),
                __dlpack__=lambda **_: torch._C._to_dlpack(sharded),
            )
            with pytest.raises(TypeError, match="with no memory of its own"):
                fastopt.global_norm(capsule)


@only("cuda-forwards", "cuda-card")
def test_a_null_pointer_is_never_launched_on(backend):
    cuda, sound = backend.xp.cuda, backend.array([1.0] * 4, "float32")
    null = backend.xp.ndarray((4,), "f", cuda.MemoryPointer(cuda.UnownedMemory(0, 16, None, 0), 0))
    optimizer = fastopt.SGD([sound, sound.copy()], lr=1.0)
    for _ in range(3):
        optimizer.step([sound.copy(), sound.copy()])
    for array in (null, with_interface(null)):
        with backend.expect(launches=0):
            with pytest.raises(TypeError, match=r"grad is a .* with no memory of its own"):
                fastopt.sgd_step(sound, array, lr=1.0)
            with pytest.raises(TypeError, match=r"grads\[1\] is a .* with no memory"):
                optimizer.step([sound.copy(), array])


@only("cuda-generic", "cuda-forwards", "cuda-card")
@pytest.mark.parametrize(("offset", "stride"), [(2, 4), (0, 6)])
def test_a_misaligned_array_is_refused_before_any_work_on_it(backend, offset, stride):
    sound, memory = backend.array([1.0] * 4, "float32"), backend.xp.zeros(8, "float32")
    start = memory.data.ptr + offset
    odd = device_memory.view_at(start, (4,), memory.dtype, (stride,), device=0, owner=memory)
    optimizer, grad = fastopt.SGD([sound, sound.copy()], lr=1.0), sound.copy()
    for _ in range(3):
        optimizer.step([grad, grad])
    for array in (odd, with_interface(odd)):
        with backend.expect(launches=0, operations=0):
            with pytest.raises(ValueError, match=r"param is misaligned.* multiples of 4 bytes"):
                fastopt.sgd_step(array, sound, lr=1.0)
            with pytest.raises(ValueError, match=r"grads\[1\] is misaligned"):
                optimizer.step([grad, array])
    assert backend.host(sound).tolist() == [-2] * 4


@only("cuda-generic", "cuda-forwards", "cuda-card")
def test_arrays_with_only_the_cuda_interface_are_used_in_place(backend):
    param, grad = backend.array([1.0, 2.0, 3.0], "float32"), backend.array([2, 0, 4, 0, 6], "f")
    with backend.expect(waits=0, uploads=0):
        fastopt.sgd_step(with_interface(param), with_interface(grad[::-2]), lr=0.5)
    assert backend.host(param).tolist() == [-2, 0, 2]
    assert fastopt.global_norm([with_interface(param[:0]), with_interface(param[2:])]) == 2


@only("cuda-forwards", "cuda-card")
def test_an_optimizer_follows_an_interface_that_has_moved(backend):
    old, new, grad = (backend.array([1.0], "float32") for _ in range(3))
    param = with_interface(old)
    optimizer = fastopt.SGD(param, lr=1.0)
    optimizer.step(grad)
    param.__cuda_array_interface__["data"] = new.data.ptr, False
    optimizer.step(grad)
    assert backend.host(old) == backend.host(new) == [0]


@only("cuda-forwards")
@pytest.mark.parametrize(("stream", "joins"), [(None, []), (1, []), (0x50, [(0x50, 0), (0, 0x50)])])
def test_the_stream_that_an_interface_names_is_joined(backend, monkeypatch, stream, joins):
    monkeypatch.setattr(activity, "joins", [])
    with backend.expect(waits=0):
        fastopt.sgd_step(with_interface(backend.array([1.0], "f"), stream=stream), [1.0], lr=1.0)
    assert [join[:2] for join in activity.joins] == joins


@only("cuda-forwards")
@pytest.mark.parametrize("library", ["torch", "interface"])
def test_minimize_joins_the_stream_of_every_gradient(backend, cuda_tensor, library):
    joins_so_far = []

    def fun(x):
        joins_so_far.append(len(activity.joins))
        (point,) = backend.host(x)
        if library == "torch":
            return float(point**4), cuda_tensor([float(4 * point**3)])
        return float(point**4), with_interface(backend.array([4 * point**3]), stream=TORCH_STREAM)

    result = fastopt.minimize(fun, backend.array([3.0]), jac=True, maxiter=2)
    assert result.nfev > 2 and joins_so_far == list(range(0, 2 * result.nfev, 2))
    there_and_back = [(TORCH_STREAM, 0), (0, TORCH_STREAM)]
    assert [join[:2] for join in activity.joins] == there_and_back * result.nfev


@only("cuda-forwards")
def test_a_value_that_is_read_on_the_host_waits_for_its_stream_every_time(backend, monkeypatch):
    awaited = []
    monkeypatch.setattr(backend.xp.cuda.runtime, "streamSynchronize", awaited.append)

    def fun(x):
        return with_interface(x**4, stream=0x50), 4 * x**3

    result = fastopt.minimize(fun, backend.array([3.0]), jac=True, maxiter=2)
    assert result.nfev > 2 and awaited == [0x50] * result.nfev


@only("cuda-generic")
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"data": (64, True)}, ValueError, "param is read-only"),
        ({"mask": object()}, TypeError, "param is a masked array"),
        ({"typestr": ">f4"}, TypeError, "native byte order"),
        ({"typestr": "<c8"}, TypeError, "must hold real numbers"),
    ],
)
def test_an_unfit_interface_is_refused(backend, change, error, message):
    with pytest.raises(error, match=message):
        fastopt.sgd_step(with_interface(backend.array([1.0], "f"), **change), [1.0], lr=1.0)


@only("cuda-card")
def test_numbas_own_arrays_are_stepped(backend):
    to_device = need("fastopt_kernels.cuda.runtime").cuda.to_device
    param, grad = to_device(np.ones(3, "float32")), to_device(np.ones(3, "float32"))
    fastopt.sgd_step(param, grad, lr=0.25)
    assert param.copy_to_host().tolist() == [0.75] * 3


@only("cuda-forwards", "cuda-card")
def test_plain_cupy_arrays_get_the_same_refusals_as_any(backend):
    buffer = backend.array(np.zeros(8), "float32")
    with pytest.raises(ValueError, match="grad overlaps param"):
        fastopt.sgd_step(buffer[:4], buffer[3:7], lr=1.0)
    with pytest.raises(ValueError, match="grad has shape"):
        fastopt.sgd_step(buffer[:4], buffer[4:].reshape(2, 2), lr=1.0)


@only("cuda-forwards", "cuda-card")
def test_gradients_seen_before_are_not_kept_alive_and_may_be_reshaped(backend):
    params, grads = ([backend.array([1.0] * 4, "float32") for _ in range(2)] for _ in range(2))
    optimizer = fastopt.SGD(params, lr=1.0)
    for _ in range(3):
        optimizer.step(grads)
    grads[1].shape = (2, 2)
    with pytest.raises(ValueError, match=r"grads\[1\] has shape \(2, 2\)"):
        optimizer.step(grads)
    grads[1] = backend.array([5.0] * 4, "float32")
    optimizer.step(grads)
    assert [backend.host(param)[0] for param in params] == [-3, -7]
    last = weakref.ref(grads.pop(0))
    assert last() is None


@only("cuda-forwards")
def test_any_dlpack_device_array_is_written_in_place(backend):
    param = backend.array([1.0, 2.0], "float32")
    foreign = SimpleNamespace(__dlpack_device__=lambda: (2, 0), __dlpack__=param.__dlpack__)
    fastopt.sgd_step(foreign, [2.0, 2.0], lr=0.5)
    assert backend.host(param).tolist() == [0.0, 1.0]


@only("cuda-forwards")
def test_the_arrays_device_is_current_during_the_call_alone(backend):
    with Call(x=SimpleNamespace(__dlpack_device__=lambda: (2, 3))):
        assert strict_cupy.cuda.Device().id == 3
    assert strict_cupy.cuda.Device().id == 0


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_real_cupy_accepts_pytorchs_stream():
    assert streams._external_stream(need("cupy").cuda, TORCH_STREAM).ptr == TORCH_STREAM


def unbacked(shape, dtype="float32", *, offset=0, device=0, strides=None):
    """A real CuPy array with no memory behind it, which is enough to be checked."""
    cupy = need("cupy")
    memory = cupy.cuda.UnownedMemory(1 << 20, 4096, None, device)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, offset), strides)


@pytest.mark.parametrize(
    ("second", "error", "message"),
    [
        ({"offset": 64, "device": 1}, ValueError, "b is on cuda:1, but a is on cuda:0"),
        ({"offset": 64, "dtype": "float16"}, TypeError, "b has dtype float16"),
        ({"offset": 64, "strides": (0,)}, ValueError, "b is a broadcast"),
        ({"offset": 8}, ValueError, "b overlaps a"),
    ],
)
def test_real_cupy_arrays_are_refused_for_the_right_reason(second, error, message):
    a = unbacked(4, strides=(8,))
    call = Call(a=a)
    call.written("a", a)
    with pytest.raises(error, match=message):
        call.written("b", unbacked(4, **second))
        call.refuse_overlaps()


@pytest.mark.parametrize("name", ["data", "data.ptr", "data.device_id", "dtype", "strides", "size"])
def test_of_a_real_cupy_array_only_the_shape_can_be_set(name):
    """So an optimizer that meets the same array again need look at nothing else."""
    array = unbacked(4)
    owner, name = array.data if "." in name else array, name.rpartition(".")[2]
    with pytest.raises(AttributeError, match="not writable"):
        setattr(owner, name, getattr(owner, name))


def test_real_cupy_views_a_reversed_bfloat16_array():
    need("cupy")
    view = device_memory.view_at(1 << 20, (3, 2), BFLOAT16, (-4, 2), device=1, owner=None)
    assert (view.data.ptr, view.device.id, view.strides) == (1 << 20, 1, (-4, 2))
    assert (view.dtype, view.data.mem.size) == (BFLOAT16, 12)


def test_interleaved_real_cupy_arrays_are_taken_as_they_are():
    a, b = unbacked(4, strides=(8,)), unbacked(4, offset=4, strides=(8,))
    call = Call(a=a)
    assert call.written("a", a) is a
    assert call.read("b", b, a, any_layout=True) is b
    call.refuse_overlaps()
    assert call.xp is need("cupy")


def torch_for(backend):
    torch = need("torch")
    if backend.on_device and not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    return torch


@only("cpu", "cuda-card")
def test_a_pytorch_optimizer_follows_its_namesake(backend):
    torch, device = torch_for(backend), "cuda" if backend.on_device else "cpu"
    ours, theirs = (
        [torch.ones(size, 3, device=device).T.requires_grad_() for size in (2000, 0, 1, 5)]
        for _ in range(2)
    )
    optimizers = fastopt.interop.torch.AdamW(ours, lr=0.1), torch.optim.AdamW(theirs, lr=0.1)
    for step in range(3):  # Later steps take their gradients by address alone.
        for optimizer, params in zip(optimizers, (ours, theirs), strict=True):
            optimizer.zero_grad()
            sum((param * (step + 1)).sin().sum() for param in params).backward()
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


@only("cuda-card")
@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_a_step_keeps_its_place_on_a_busy_pytorch_stream(backend):
    torch = torch_for(backend)
    param, grad = torch.zeros(2, 1 << 20, device="cuda")
    fastopt.sgd_step(param, grad, lr=1.0)  # Compiling would outlast the sleep below.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        grad += 1
        fastopt.sgd_step(param, grad, lr=1.0)
        assert (param == -1).all()
