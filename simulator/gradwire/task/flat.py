"""A model whose trainable parameters and their gradients are views into two flat vectors."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradwire.errors import ConfigError
from gradwire.layout import Layout


class Buffers:
    """Some of a model's buffers, read and written as two flat vectors: statistics, and integer counters."""

    def __init__(self, places: list[tuple[nn.Module, str]], device: torch.device) -> None:
        # Buffers are looked up on each use, because a module may replace them in a forward pass.
        self._places = [
            [(owner, name) for owner, name in places if getattr(owner, name).is_floating_point() == floats]
            for floats in (True, False)
        ]
        self._nothing = [torch.empty(0, dtype=dtype, device=device) for dtype in (torch.float32, torch.int64)]

    def __bool__(self) -> bool:
        return any(self._places)

    @torch.no_grad()
    def read(self) -> list[Tensor]:
        """Return copies of the statistics and of the counters, as two flat vectors."""
        return [
            torch.cat([nothing, *(owner._buffers[name].reshape(-1) for owner, name in places)])  # type: ignore[union-attr]
            for places, nothing in zip(self._places, self._nothing, strict=True)
        ]

    @torch.no_grad()
    def write(self, vectors: list[Tensor]) -> None:
        """Write the vectors from `read` back into the buffers."""
        for places, vector in zip(self._places, vectors, strict=True):
            if targets := [getattr(owner, name) for owner, name in places]:
                parts = vector.split([target.numel() for target in targets])
                torch._foreach_copy_(targets, [p.view_as(t) for p, t in zip(parts, targets, strict=True)])


class Vectors:
    """Parameters with their `layout`, as one vector of `weights` and one for their `gradient`."""

    def __init__(self, layout: Layout, weights: Tensor, gradient: Tensor) -> None:
        self.layout, self.weights, self.gradient = layout, weights, gradient


class FlatModel(Vectors):
    """A module whose trainable parameters are views into `weights`. Frozen parameters and buffers are not.

    Tensors named in `personal` stay on the workers. Their parameters follow the shared ones in `trainable`.
    """

    def __init__(self, module: nn.Module, device: torch.device, personal: Collection[str] = ()) -> None:
        self.module, self.device = module, device
        named = [(name, p) for name, p in module.named_parameters() if p.requires_grad]
        if not named:
            raise ConfigError("has no trainable parameters.", "model")
        shared = Layout.of([item for item in named if item[0] not in personal], device)
        if not shared.size:
            raise ConfigError("leaves the workers no parameter to share.", "personal")
        named.sort(key=lambda item: item[0] in personal)

        layout = Layout.of(named, device)
        self.parameters: list[Tensor] = [parameter for _, parameter in named]
        self.trainable = Vectors(
            layout, torch.cat([p.detach().reshape(-1) for p in self.parameters]), layout.zeros()
        )
        self.gradients = layout.split(self.trainable.gradient)
        for parameter, view in zip(self.parameters, layout.split(self.trainable.weights), strict=True):
            parameter.data = view
        super().__init__(
            shared, self.trainable.weights[: shared.size], self.trainable.gradient[: shared.size]
        )
        self.personal_weights = self.trainable.weights[shared.size :]

        places: tuple[list[tuple[nn.Module, str]], ...] = ([], [])
        for prefix, owner in module.named_modules():
            for name, _ in owner.named_buffers(recurse=False):
                if owner.training and name not in owner._non_persistent_buffers_set:
                    places[f"{prefix}.{name}".lstrip(".") in personal].append((owner, name))
        self.buffers, self.personal_buffers = (Buffers(part, device) for part in places)

    def expose_gradients(self) -> None:
        """Make each parameter's `.grad` its view of the gradient's vector."""
        for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
            parameter.grad = gradient

    def read_personal(self) -> list[Tensor]:
        """Return copies of the personal weights, statistics and counters, which stay on a worker."""
        return [self.personal_weights.clone(), *self.personal_buffers.read()]

    def write_personal(self, vectors: list[Tensor]) -> None:
        """Write the vectors from `read_personal` back into the model."""
        self.personal_weights.copy_(vectors[0])
        self.personal_buffers.write(vectors[1:])

    def state_dict(self) -> dict[str, Tensor]:
        """Return a copy of the state on the CPU, which loads into the unmodified model."""
        return as_state_dict(self.module, on_cpu(self.module.state_dict()))


def on_cpu(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a model's state, as a plain dictionary with its tensors on the CPU."""
    return {name: v.to("cpu", copy=True) if isinstance(v, Tensor) else v for name, v in state.items()}


def as_state_dict(module: nn.Module, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` as a state dict with the module's `_metadata`. Some layers need its versions to load."""
    state = module.state_dict()
    state.clear()
    state.update(values)
    return state
