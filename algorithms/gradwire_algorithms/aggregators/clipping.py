"""Limiting a vector's Euclidean norm."""

import torch
from torch import Tensor

from gradwire import kernels


def clipped(x: Tensor, radius: float) -> Tensor:
    """Return `x` itself if its norm is within `radius`, and otherwise a copy that is scaled to that norm."""
    norm = float(kernels.bucket_norms(x, "l2"))
    if norm <= radius:
        return x
    if radius / norm > 1e-30 and norm < 1e30:
        return x * (radius / norm)
    wide = x.double()  # the norm or the factor is near the end of float32's range
    return wide.mul_(radius / float(torch.linalg.vector_norm(wide))).float()
