"""What the built-in models share: norms, and checks that the inputs suit them."""

from typing import Annotated, Literal

from annotated_types import Le
from torch import nn

from gradwire.config.options import Count
from gradwire.data.source import is_image
from gradwire.errors import ConfigError

Norm = Literal["batch", "group"]
Shape = tuple[Count, ...]
Classes = Annotated[Count, Le(100_000_000)]
Depth = Annotated[Count, Le(10_000)]
Width = Annotated[Count, Le(1_000_000)]


def norm_layer(norm: Norm, channels: int) -> nn.Module:
    """Build BatchNorm, or GroupNorm with two groups, as is usual in federated learning (Hsieh et al., 2020)."""
    return nn.BatchNorm2d(channels) if norm == "batch" else nn.GroupNorm(2, channels)


def image_shape(model: str, shape: Shape, smallest: int = 1) -> tuple[int, int, int]:
    """Return the channels, height and width, or refuse inputs of a shape that `model` cannot take."""
    if not is_image(shape):
        advice = {
            2: "If they are greyscale images, add a channel axis: x[:, None].",
            3: "Their channels seem to come last: move them with x.transpose(0, 3, 1, 2).",
        }.get(len(shape), 'Use "logreg", or a model of your own.')
        problem = (
            f"{model} takes images of shape (channels, height, width), but the inputs have shape {shape}."
        )
        raise ConfigError(f"{problem} {advice}", "model.name")
    channels, height, width = shape
    if min(height, width) < smallest:
        problem = (
            f"{model} takes images of at least {smallest}×{smallest} pixels, but these have {height}×{width}."
        )
        raise ConfigError(f'{problem} Set data.image_size, or use "resnet20" or "logreg".', "model.name")
    return channels, height, width


def colour_image(model: str, shape: Shape, smallest: int = 1) -> tuple[int, int]:
    """Return the height and width, for a model that takes three channels."""
    channels, height, width = image_shape(model, shape, smallest)
    if channels != 3:
        problem = f"{model} takes images of 3 channels, but these have {channels}."
        raise ConfigError(f'{problem} Store them in colour, or use "resnet20" or "cnn".', "model.name")
    return height, width


def square_image(model: str, shape: Shape, multiple: int) -> int:
    """Return the side of the images, for a model that cuts them into squares of `multiple` pixels."""
    height, width = colour_image(model, shape)
    if height != width or height % multiple:
        fitting = -(-max(height, width) // multiple) * multiple
        raise ConfigError(
            f"{model} takes square images whose side is a multiple of {multiple} pixels, but these have "
            f"{height}×{width}. Set data.image_size, such as to {fitting}.",
            "model.name",
        )
    return height


def attention_heads(width: int, heads: int | None, each: int) -> int:
    """Return `heads`, or by default one for `each` channels, and check that they divide the width."""
    count = heads or max(width // each, 1)
    if width % count:
        raise ConfigError(
            f"is {width}, which {count} heads cannot share equally. Choose a multiple of {heads or each}, "
            "or set model.heads.",
            "model.width",
        )
    return count
