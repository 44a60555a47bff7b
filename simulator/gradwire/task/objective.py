"""What is minimised and what is reported: classification, unless the user says otherwise."""

import re
import traceback
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from gradwire.data.examples import IGNORED
from gradwire.errors import ConfigError

Loss = Callable[[Tensor, Tensor], Tensor]  # (outputs, targets) -> the batch's mean
Metrics = Callable[[Tensor, Tensor], Mapping[str, Tensor | float]]  # likewise, by name


_TORCH_LOSS_FILES = (torch.nn.functional.__file__, torch.functional.__file__)
_TAKEN = ("round", "worker", "examples", "lr")  # columns of the tables that metrics go into


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The default loss. Classes are on axis 1, also where there is a label for each token or pixel."""
    if labels.dim() == 1 or labels.is_floating_point():
        return torch.nn.functional.cross_entropy(logits, labels)
    losses = torch.nn.functional.cross_entropy(logits, labels, ignore_index=IGNORED, reduction="none")
    return _mean_of_examples(losses, labels)


def accuracies(logits: Tensor, labels: Tensor) -> dict[str, float]:
    """The default metrics, as fractions. Of classes that tie, the lowest is the prediction."""
    best = logits.topk(min(5, logits.shape[1]), dim=1).indices
    if labels.dim() > 1:
        hits = {
            "top1_accuracy": logits.argmax(1) == labels,
            "top5_accuracy": (best == labels[:, None]).any(1),
        }
        return {
            name: float(_mean_of_examples(hit.cpu().double(), labels.cpu())) for name, hit in hits.items()
        }
    return {
        "top1_accuracy": int((logits.argmax(1) == labels).sum()) / labels.numel(),
        "top5_accuracy": int((best == labels.unsqueeze(1)).sum()) / labels.numel(),
    }


def checked_loss(function: Loss | type[nn.Module]) -> Loss:
    """A user's loss, with a clear error if it does not fit the data. A class such as `nn.MSELoss` is made first."""
    call = function() if isinstance(function, type) else function

    def loss(outputs: Tensor, targets: Tensor) -> Tensor:
        try:
            value = call(outputs, targets)
        except (RuntimeError, ValueError, IndexError) as error:
            if traceback.extract_tb(error.__traceback__)[-1].filename not in _TORCH_LOSS_FILES:
                raise  # in the user's own code, which the traceback shows
            raise misfit(error, outputs, targets) from None
        if not (isinstance(value, Tensor) and value.numel() == 1):
            raise ConfigError(f"must give the batch's mean as a tensor, not {_describe(value)}.", "loss")
        return value

    return loss


def misfit(error: Exception, outputs: object, targets: Tensor) -> ConfigError:
    """For when one of PyTorch's losses refuses a batch."""
    shown = [
        f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        for x in (outputs, targets)
    ]
    advice = (
        " A loss such as BCEWithLogitsLoss needs targets that are stored as floats, in the outputs' shape."
    )
    return ConfigError(
        f"cannot take outputs that are {shown[0]} with targets that are {shown[1]}: "
        f"{str(error).rstrip('.')}.{advice * (not targets.is_floating_point())}",
        "loss",
    )


def checked_metrics(function: Metrics, loss_name: str) -> Metrics:
    """A user's metrics, with a clear error for what cannot be a column of the log."""

    def metrics(outputs: Tensor, targets: Tensor) -> Mapping[str, Tensor | float]:
        values = function(outputs, targets)
        if not isinstance(values, Mapping):
            raise ConfigError(f"must give a dictionary of means, not {_describe(values)}.", "metrics")
        for name, value in values.items():
            if name in (*_TAKEN, loss_name):
                raise ConfigError(f'"{name}" is a column of the log already. Choose another name.', "metrics")
            if not (isinstance(name, str) and re.fullmatch(r"[^/\0]*\w[^/\0]*", name)):
                raise ConfigError(f'{name!r} cannot name a column. Use a word, without "/".', "metrics")
            if isinstance(value, Tensor) and value.numel() != 1:
                raise ConfigError(f'"{name}" must be the batch\'s mean, not {_describe(value)}.', "metrics")
        return values

    return metrics


def _mean_of_examples(values: Tensor, labels: Tensor) -> Tensor:
    """Each example's mean over its counted positions, averaged. `values` is zero at the others.

    Batches, micro-batches and workers are weighted by their examples, so only this mean is the same
    however the examples are grouped.
    """
    counted = (labels != IGNORED).flatten(1).sum(1)
    return (values.flatten(1).sum(1) / counted.clamp(min=1)).mean()


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return f"an object of type {type(value).__name__}"
