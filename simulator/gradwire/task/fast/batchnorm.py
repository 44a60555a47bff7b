"""BatchNorm in training, alone or with the ReLU after it, in two passes over memory each way."""

from typing import Any

import torch
from torch import Tensor

from gradwire.task import fast

_FEWEST_ENTRIES = 2**17  # smaller inputs are not worth loading the compiler for
_LANES = 16


def suits(x: Tensor, vectors: tuple[Tensor | None, ...]) -> bool:
    """Return whether `Normalise` applies and is faster. `vectors` are the layer's parameters and statistics."""
    return (
        x.dim() == 4
        and x.numel() >= max(_FEWEST_ENTRIES, 2 * x.shape[1])
        and not x.shape[1] % _LANES
        and x.dtype == torch.float32
        and x.is_contiguous(memory_format=torch.channels_last)
        and all(
            v is not None and (v.shape, v.dtype, v.stride()) == (x.shape[1:2], x.dtype, (1,)) for v in vectors
        )
    )


class Normalise(torch.autograd.Function):
    """`batch_norm` with the batch's own statistics."""

    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        running: tuple[Tensor, Tensor],
        momentum: float,
        eps: float,
    ) -> Tensor:
        y, context.statistics, context.eps = torch.empty_like(x), x.new_empty(2, x.shape[1]), eps
        options = (float(momentum), float(eps))
        fast.batchnorm_loops.forward(_rows(y), context.statistics, *running, _rows(x), weight, bias, *options)
        context.save_for_backward(x, weight, bias)
        context.set_materialize_grads(False)
        return y

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if gradients[0] is None:  # `Rectify` has done it
            return (None,) * 6
        x, weight, _ = context.saved_tensors
        return *_gradients(context, x, weight, gradients[0], None), None, None, None


class Rectify(torch.autograd.Function):
    """ReLU on the output of `Normalise`. Its backward pass covers both, so no gradient is stored between them."""

    @staticmethod
    def forward(
        context: Any, y: Tensor, inplace: bool, node: Any, x: Tensor, weight: Tensor, _: Tensor
    ) -> Tensor:
        z = y.relu_() if inplace else y.relu()
        if inplace:
            context.mark_dirty(z)
        context.statistics, context.eps = node.statistics, node.eps
        context.save_for_backward(x, weight, z)
        return z

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, z = context.saved_tensors
        return None, None, None, *_gradients(context, x, weight, gradients[0], z)


def rectified(y: Tensor, inplace: bool) -> Tensor | None:
    """Return the fused ReLU of `y`, or None unless `y` comes from `Normalise` and nothing needs its gradient."""
    node: Any = y.grad_fn
    if getattr(node, "_forward_cls", None) is not Normalise or y._backward_hooks or y.retains_grad:
        return None
    z: Tensor = Rectify.apply(y, inplace, node, *node.saved_tensors)
    return z


def _gradients(context: Any, x: Tensor, weight: Tensor, g: Tensor, z: Tensor | None) -> tuple[Tensor, ...]:
    """Return the gradients of the input, the weight and the bias. `z` is the ReLU's output, if there is one."""
    if torch.is_grad_enabled():  # a gradient that will itself be differentiated
        saved = (x, weight, None, None, *context.statistics, True, context.eps, [True] * 3)
        return tuple(torch.ops.aten.native_batch_norm_backward(g if z is None else g * (z > 0), *saved))
    of_x, of_weight, of_bias = torch.empty_like(x), torch.empty_like(weight), torch.empty_like(weight)
    passed = x.new_empty(0, 0) if z is None else _rows(z)
    fast.batchnorm_loops.backward(
        _rows(of_x), of_weight, of_bias, _rows(g), passed, _rows(x), context.statistics, weight
    )
    return of_x, of_weight, of_bias


def _rows(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).contiguous().view(-1, images.shape[1])
