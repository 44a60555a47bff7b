"""Calling a model with other tensors in place of its own: many workers' at once, or a device's."""

from typing import Any

from torch import Tensor, nn
from torch.func import functional_call


def moving_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that a forward pass may change: those of layers in training mode."""
    return {
        name: buffer
        for name, buffer in module.named_buffers()
        if module.get_submodule(name.rpartition(".")[0]).training
    }


def call_with(module: nn.Module, state: dict[str, Tensor], /, *arguments: Any, **options: Any) -> Any:
    """Call the module with the parameters and buffers in `state`. `state` gets any buffer that a layer replaces.

    Tied weights are handled here. `functional_call` would swap a layer that is listed twice two times, and so fail to
    restore its own tensors.
    """
    names = {id(tensor): name for name, tensor in (*module.named_parameters(), *module.named_buffers())}
    places = {
        f"{prefix}.{key}".lstrip("."): state[names[id(tensor)]]
        for prefix, owner in module.named_modules()
        for key, tensor in (owner._parameters | owner._buffers).items()
        if names.get(id(tensor)) in state
    }
    outputs = functional_call(module, places, arguments, options, tie_weights=False)
    state.update({name: places[name] for name in state})
    return outputs
