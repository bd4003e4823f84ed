"""Device arrays of CuPy, PyTorch and other libraries, and the order of their streams."""

from types import SimpleNamespace

import numpy as np
import pytest

import fastopt
from fastopt._intake import Call, streams
from tests.support import strict_cupy
from tests.support.backends import only
from tests.support.optional import need
from tests.support.strict_cupy.activity import activity

TORCH_STREAM = 0x70C0


@pytest.fixture
def cuda_tensor(monkeypatch):
    """Makes tensors that claim to be on a card, whose current stream is `TORCH_STREAM`."""
    torch = need("torch")

    class CudaTensor(torch.Tensor):
        is_cpu, is_cuda, device = False, True, torch.device("cuda", 0)

        def __dlpack__(self, **keywords):
            return self.as_subclass(torch.Tensor).__dlpack__(**keywords)

    stream = SimpleNamespace(cuda_stream=TORCH_STREAM)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(activity, "joins", [])
    return lambda values: torch.tensor(values).as_subclass(CudaTensor)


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
