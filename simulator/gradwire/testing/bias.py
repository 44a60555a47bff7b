"""Telling bias from noise, given independent draws of an estimate."""

import math

import torch
from torch import Tensor

DRAWS = 64
_ROUNDING = 1e-5  # a relative bias below this may be float32's own
# In standard errors. They are wide because sparse estimates are far from normal.
_ALONG, _ANYWHERE = 7, 12


def bias(draws: Tensor, truth: Tensor) -> float:
    """Return the norm of the mean error of the rows of `draws`, over that of `truth`. It is 0 if noise explains it."""
    errors = (draws.double() - truth) / truth.norm()
    pairs = len(errors) * (len(errors) - 1)

    # Two draws' errors have the squared bias as their expected inner product (Chen and Qin, 2010).
    products = (errors @ errors.T).fill_diagonal_(0)
    found = 0.0
    if products.sum() > _ANYWHERE * math.sqrt(2) * products.norm():
        found = math.sqrt(products.sum() / pairs)

    # A far smaller bias shows along its usual directions: a wrong factor, or rounding towards zero or down.
    for direction in (truth, truth.sign(), torch.ones_like(truth)):
        along = errors @ (direction / direction.norm())
        if along.mean().abs() > _ALONG * along.std() / math.sqrt(len(along)):
            found = max(found, abs(float(along.mean())))
    return found if found > _ROUNDING else 0.0
