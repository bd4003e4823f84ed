"""PyTorch as it behaves with a card, imitated in host memory.

Within `imitated()`, `device="cuda"` and `.cuda()` work, and results lie where their inputs do. A
tensor on the card cannot become a NumPy array or meet a host tensor. The tensors are of the plain
types, so they take the same paths through fastopt as real ones.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

STREAM = 0x70C0
_CARD, _HOST = torch.device("cuda", 0), torch.device("cpu")
_MAY_MIX = {"copy_", "to", "__getitem__", "__setitem__", "_has_compatible_shallow_copy_type"}


def _is_on_host(tensor):
    """Only host tensors are marked, since the backward pass makes its tensors out of sight."""
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "is_on_host", False)


def _on_host(tensor):
    with torch._C.DisableTorchFunction():
        tensor.untyped_storage().is_on_host = True
    return tensor


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _is_device(value):
    return isinstance(value, torch.device) or (type(value) is str and value in {"cpu", "cuda"})


class _Devices(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name in {"cpu", "cuda"}:
            function, name, args = torch.Tensor.to, "to", (args[0], name)
        inputs = _tensors((args, kwargs))
        asked = [torch.device(leaf) for leaf in tree_leaves((args, kwargs)) if _is_device(leaf)]
        if function is torch.device or name in {"_parse_to", "__get__", "__set__"}:
            return function(*args, **kwargs)
        places = {
            _is_on_host(tensor) for tensor in inputs if tensor.ndim or not _is_on_host(tensor)
        }
        if len(places) > 1 and name not in _MAY_MIX:
            raise RuntimeError(f"{name} expected all tensors to be on the same device")
        if name in {"numpy", "__array__"} and not _is_on_host(args[0]):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        to_host = asked[0].type == "cpu" if asked else False not in places
        args, kwargs = tree_map(lambda leaf: _HOST if _is_device(leaf) else leaf, (args, kwargs))
        result = function(*args, **kwargs)
        if name in {"to", "as_tensor"} and inputs and to_host != _is_on_host(result):
            result = result.clone()
        if to_host:
            for tensor in _tensors(result):
                _on_host(tensor)
        return result


@contextmanager
def imitated():
    """PyTorch's current stream has the pointer `STREAM`. Make every tensor inside this block."""
    stream, from_numpy = SimpleNamespace(cuda_stream=STREAM), torch.from_numpy
    members = {
        "is_cpu": _is_on_host,
        "is_cuda": lambda tensor: not _is_on_host(tensor),
        "device": lambda tensor: _HOST if _is_on_host(tensor) else _CARD,
    }
    with pytest.MonkeyPatch.context() as patch, _Devices():
        for name, get in members.items():
            patch.setattr(torch.Tensor, name, property(get))
        patch.setattr(torch.Tensor, "__dlpack__", lambda self, **_: torch._C._to_dlpack(self))
        patch.setattr(torch, "from_numpy", lambda array: _on_host(from_numpy(array)))
        patch.setattr(torch.cuda, "current_stream", lambda device: stream)
        yield
