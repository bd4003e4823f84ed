"""What K-BFGS needs to know of a PyTorch model: its linear layers, and its buffers."""

import torch
from torch import Tensor, nn

from fastopt._atomic import uninterrupted
from fastopt.kbfgs.layer import LayerWeights


def trained_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """The linear layers that have something to train, by name. Refuse what K-BFGS cannot train."""
    layers, owners, others = {}, dict[Tensor, str](), []
    for layer_name, module in model.named_modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise ValueError(
                "K-BFGS cannot train a DistributedDataParallel model: each process would learn "
                "its own curvature, and the replicas would drift apart"
            )
        is_plain = isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward
        for role, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if not parameter.requires_grad:
                continue
            name = _parameter_name(layer_name, role)
            if owners.setdefault(parameter, name) != name:
                raise ValueError(f"{name} is tied to {owners[parameter]}; K-BFGS cannot share it")
            if isinstance(module, nn.Linear) and is_plain and role in ("weight", "bias"):
                layers[layer_name] = module
            else:
                others.append(f"{name} ({type(module).__name__})")
    if others:
        raise ValueError(
            "K-BFGS trains only the weights and biases of plain nn.Linear layers, but these are "
            f"trainable too: {', '.join(others)}. Freeze them with requires_grad_(False)"
        )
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
