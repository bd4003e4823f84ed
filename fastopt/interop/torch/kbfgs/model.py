"""What K-BFGS needs to know of a PyTorch model: its linear layers, and its buffers."""

from collections import Counter
from collections.abc import Collection

import torch
from torch import Tensor, nn

from fastopt._atomic import uninterrupted
from fastopt.interop.torch.shards import is_distributed
from fastopt.kbfgs.layer import LayerWeights


def trained_layers(model: nn.Module, excluded: Collection[Tensor]) -> dict[str, nn.Linear]:
    """By name, the linear layers whose own forward is all that uses their trainable parameters.

    Args:
        excluded: Parameters whose layers are left out in any case.
    """
    modules = dict(model.named_modules())
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in modules.values()):
        raise _drifting("a DistributedDataParallel model")
    if any(map(is_distributed, model.parameters())):
        raise _drifting("DTensor parameters")
    holders = Counter(
        parameter
        for module in modules.values()
        for _, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
    )
    # Attention uses this layer's weights without calling it.
    uncalled = {m.out_proj for m in modules.values() if isinstance(m, nn.MultiheadAttention)}
    layers = {}
    for name, module in modules.items():
        if isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward:
            trained = {role: p for role, p in module.named_parameters() if p.requires_grad}
            is_plain = trained.keys() <= {"weight", "bias"} and module not in uncalled
            is_alone = all(holders[p] == 1 and p not in excluded for p in trained.values())
            if trained and is_plain and is_alone:
                layers[name] = module
    return layers


def trained_weights(name: str, layer: nn.Linear) -> LayerWeights:
    tensors = {"weight": layer.weight, "bias": layer.bias}
    trained = {role: t for role, t in tensors.items() if t is not None and t.requires_grad}
    arrays = {_parameter_name(name, role): tensor for role, tensor in trained.items()}
    return LayerWeights(f"layer {name!r}" if name else "the layer", arrays, "bias" in trained)


class SavedBuffers:
    """A copy of the buffers that a pass may change, such as BatchNorm's running statistics."""

    def __init__(self, model: nn.Module) -> None:
        self._saved = [
            (module, name, buffer, buffer.detach().clone())
            for module in model.modules()
            if module.training
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.layout is torch.strided and buffer.is_contiguous()
            if not nn.parameter.is_lazy(buffer)
        ]

    def restore(self) -> None:
        with uninterrupted():
            for module, name, buffer, values in self._saved:
                if getattr(module, name) is not buffer:
                    setattr(module, name, buffer)
                if buffer.shape == values.shape:
                    buffer.data.copy_(values)


def _parameter_name(layer: str, role: str) -> str:
    return f"{layer}.{role}" if layer else role


def _drifting(what: str) -> ValueError:
    return ValueError(
        f"K-BFGS cannot train {what}: each process would learn its own curvature, and the "
        "replicas would drift apart"
    )
