"""What KELS keeps of a model: as masks, as the model with the rest set to zero, and as a smaller model."""

import copy

import torch
from torch import Tensor, nn

from gradwire import ConfigError, resize
from gradwire_algorithms.evolution.channels import first, kept_channels
from gradwire_algorithms.evolution.split import Convolution, Masks, split_layers


class Slimming:
    """Derives KELS's masks and slim network from a model, without changing it. `inputs` is a sample batch."""

    def __init__(self, model: nn.Module, inputs: Tensor, rate: float, bias_rate: float | None = None) -> None:
        self._model, self._inputs = model, inputs
        self._bias_rate = None if bias_rate == rate else bias_rate  # None: a bias goes with its channel
        self._channels = kept_channels(model, inputs, rate)

    def masks(self) -> Masks:
        """Return the masks of the weights, and of the convolutions' biases."""
        masks = {}
        for name, layer in split_layers(self._model).items():
            if name in self._channels:
                rows, columns, is_head = self._channels[name]
                kernel = [1] * (layer.weight.dim() - 2)
                block = rows.outer(columns).view(len(rows), len(columns), *kernel)
                masks[f"{name}.weight"] = block.expand(layer.weight.shape)
                if isinstance(layer, Convolution) and layer.bias is not None:
                    rate = None if is_head else self._bias_rate
                    masks[f"{name}.bias"] = rows if rate is None else first(len(rows), rate)
        return masks

    @torch.no_grad()
    def masked(self) -> nn.Module:
        """Return a copy of the model with the masked-out weights and the cut channels set to zero."""
        model, masks = copy.deepcopy(self._model), self.masks()
        for prefix, (rows, _, _) in self._channels.items():
            layer = model.get_submodule(prefix)
            for name, parameter in layer.named_parameters(prefix, recurse=False):
                kept = masks.get(name, rows) & rows.view(-1, *[1] * (parameter.dim() - 1))
                parameter.masked_fill_(~kept.to(parameter.device), 0)
        return model

    def slim(self) -> nn.Module:
        """Return the masked model with the cut channels removed."""
        model, state = self.masked(), {}
        for prefix, (rows, columns, _) in self._channels.items():
            layer = model.get_submodule(prefix)
            for name, tensor in layer.state_dict(prefix=f"{prefix}.").items():
                if tensor.dim():
                    state[name] = tensor[rows] if tensor.dim() == 1 else tensor[rows][:, columns]
        return resize(model, state)

    @torch.no_grad()
    def check(self) -> None:
        """Raise `ConfigError` unless the slim and masked models agree. Tracing cannot detect hard-coded widths."""
        advice = "Its code probably spells out a width, as x.view(-1, 512) does and x.flatten(1) does not."
        with torch.random.fork_rng(devices=[]):
            try:
                outputs = []
                for model in (self.masked(), self.slim()):
                    torch.default_generator.manual_seed(0)
                    outputs.append(model.eval()(self._inputs.clone()))
                torch.testing.assert_close(*outputs, rtol=1e-2, atol=1e-3 * _largest(outputs[0]))
            except RuntimeError as error:
                raise ConfigError(f"with fewer channels it fails ({error}). {advice}") from None
            except AssertionError:
                raise ConfigError(
                    f"with fewer channels its outputs differ from the masked model's. {advice}"
                ) from None


def _largest(outputs: object) -> float:
    return outputs.abs().max().item() if isinstance(outputs, Tensor) else 1.0
