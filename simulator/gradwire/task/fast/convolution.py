"""A faster 3×3 convolution of stride 1, which chooses between Winograd, sparse loops and PyTorch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gradwire.task import fast
from gradwire.task.fast import winograd

_LANES = 16

# Below these it does not pay to load the loops or to transform the filters; above, they leave the cache.
_FEWEST_PRODUCTS, _FEWEST_PIXELS, _MOST_FILTERS = 2**22, 512, 128 * 128

_MOST_DENSITY = 0.2  # of a gradient whose zeros are worth skipping. Max-pooling and a ReLU leave about 1/8
_SAMPLE = 4096


def suits(x: Tensor, weight: Tensor, padding: int) -> bool:
    """Return whether `Convolution` applies to these tensors and is faster than PyTorch."""
    if x.dim() != 4 or weight.shape[1:] != (x.shape[1], 3, 3) or min(x.shape[2:]) + 2 * padding < 3:
        return False
    outputs, inputs = weight.shape[:2]
    return (
        not (inputs % _LANES or outputs % _LANES)
        and 0 < inputs * outputs <= _MOST_FILTERS
        and x.numel() // inputs >= max(_FEWEST_PIXELS, _FEWEST_PRODUCTS / weight.numel())
        and x.is_contiguous(memory_format=torch.channels_last)
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    )


class Convolution(torch.autograd.Function):
    """`conv2d` with a padding of 0 or 1, in float32 or bfloat16. PyTorch's bfloat16 is as fast as Winograd."""

    @staticmethod
    def forward(context: Any, padding: int, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        context.save_for_backward(x, weight)
        context.padding = padding
        if x.dtype == torch.bfloat16:
            return F.conv2d(x, weight, bias, padding=padding)
        return _channels_first(winograd.forward(_channels_last(x), weight, bias, padding))

    @staticmethod
    @torch.autocast("cpu", enabled=False)  # type: ignore[untyped-decorator]
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients. Autocast is turned off, as a model may take a gradient in its forward pass."""
        (x, weight), padding, needed = context.saved_tensors, context.padding, context.needs_input_grad
        g, by_x, by_bias = gradients[0], needed[1], any(needed[3:])
        sparse = _is_sparse(g)
        if torch.is_grad_enabled() or (x.dtype == torch.bfloat16 and not sparse):
            geometry = ([1, 1], [padding] * 2, [1, 1], False, [0, 0], 1)
            found = torch.ops.aten.convolution_backward(
                g, x, weight, [len(weight)], *geometry, [by_x, needed[2], by_bias]
            )
            return (None, *found)[: len(needed)]
        if sparse:
            of_x, of_weight, of_bias = _skipping_zeros(_channels_last(x), weight, _channels_last(g), padding)
        else:
            of_x, of_weight = winograd.backward(_channels_last(x), weight, _channels_last(g), padding, by_x)
            of_bias = g.sum((0, 2, 3)) if by_bias else g
        found = (None, _channels_first(of_x), of_weight, of_bias)
        return tuple(gradient if wanted else None for gradient, wanted in zip(found, needed, strict=False))


def _is_sparse(g: Tensor) -> bool:
    """Guess whether `g` is sparse from the first image's middle rows. A wrong guess only costs time."""
    middle, rows = g.shape[2] // 2, max(_SAMPLE // (g.shape[1] * g.shape[3]) // 2, 1)
    sample = g[0, :, max(middle - rows, 0) : middle + rows]
    return bool(sample.count_nonzero() <= _MOST_DENSITY * sample.numel())


def _skipping_zeros(x: Tensor, weight: Tensor, g: Tensor, padding: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the input, the weights and the bias, using only the nonzero entries of `g`."""
    outputs, inputs = weight.shape[:2]
    x = F.pad(x, (0, 0, 1, 1, 1, 1)).contiguous() if padding else x
    filters = (
        weight.float().permute(2, 0, 3, 1).reshape(3, outputs, -1, 3 * _LANES).transpose(1, 2).contiguous()
    )
    of_x, of_filters, of_bias = torch.empty_like(x), torch.zeros_like(filters), x.new_zeros(outputs)
    fast.sparse_loops.backward(of_x, of_filters, of_bias, x, filters, g)
    of_weight = of_filters.transpose(1, 2).reshape(3, outputs, 3, inputs).permute(1, 3, 0, 2)
    return of_x[:, 1:-1, 1:-1].contiguous() if padding else of_x, of_weight, of_bias


def _channels_last(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).float().contiguous()


def _channels_first(images: Tensor) -> Tensor:
    """Move the channels back to axis 1. The result is detached, since the model could not modify a view in place."""
    return images.permute(0, 3, 1, 2).detach()
