"""3×3 convolutions by Winograd's F(2×2, 3×3) (Lavin and Gray, 2016): 16 products where there were 36.

Its constants are 1 and ½, so it rounds about as the direct sum does. Larger tiles would not.
Images are contiguous, with their channels last.
"""

from functools import lru_cache

import torch
from torch import Tensor

from gradwire.task import fast

_LANES = 16
_G = torch.tensor(
    [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], dtype=torch.float32, device="cpu"
)
_TRANSFORM = torch.kron(_G, _G)  # from a filter's 9 taps to its 16 points
_FLIPPED = _TRANSFORM.flip(1)


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """Return the convolution of `x` with `weight`, plus `bias`."""
    images, height, width, _ = x.shape
    y = x.new_empty(images, height + 2 * padding - 2, width + 2 * padding - 2, len(weight))
    bias = x.new_zeros(len(weight)) if bias is None else bias.contiguous()
    _convolve(y, x, _points(_TRANSFORM, weight), bias, x.new_empty(0, 0), y, padding)
    return y


def backward(x: Tensor, weight: Tensor, g: Tensor, padding: int, by_x: bool) -> tuple[Tensor, Tensor]:
    """Return the gradients of the input (only computed if `by_x`) and of the weights.

    The first is the convolution of `g` with the flipped filters. The second is that convolution's own gradient with
    respect to its filters, so one pass that transforms `g` gives both.
    """
    outputs, inputs = weight.shape[:2]
    of_x, of_points = torch.empty_like(x), x.new_zeros(16, outputs * inputs)
    filters = _points(_FLIPPED, weight.transpose(0, 1)) if by_x else x.new_empty(0, 0)
    _convolve(of_x, g, filters, x.new_zeros(inputs), of_points, x, 2 - padding)
    taps = (_FLIPPED.T @ of_points).view(9, -1, outputs, _LANES)
    return of_x, taps.permute(2, 1, 3, 0).reshape(weight.shape)


def _points(transform: Tensor, weight: Tensor) -> Tensor:
    return transform @ torch.unflatten(weight, 0, (-1, _LANES)).transpose(1, 2).reshape(-1, 9).T


def _convolve(y: Tensor, x: Tensor, u: Tensor, bias: Tensor, du: Tensor, z: Tensor, padding: int) -> None:
    scratch = (x.new_empty(16 * (images.shape[3] + 1) * _LANES) for images in (x, y))
    fast.winograd_loops.convolve(y, x, u, bias, du, z, _places(*y.shape[:3]), padding, *scratch)


@lru_cache(64)
def _places(images: int, rows: int, columns: int) -> Tensor:
    """Return each tile's image, row and column, padded to a multiple of 16 with tiles outside the image."""
    places = torch.cartesian_prod(torch.arange(images), torch.arange(0, rows, 2), torch.arange(0, columns, 2))
    return torch.cat([places, torch.tensor([0, rows + 4, 0]).repeat(-len(places) % _LANES, 1)])
