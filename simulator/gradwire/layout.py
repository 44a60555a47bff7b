"""How a model's tensors lie in one flat vector."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """Names and shapes, in the order of `named_parameters`. Each tensor is row-major in its own shape."""

    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    device: torch.device | str = "cpu"

    @classmethod
    def of(cls, tensors: Iterable[tuple[str, Tensor]], device: torch.device | str = "cpu") -> Self:
        """Return the layout of named tensors."""
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors}
        return cls(tuple(shapes), tuple(shapes.values()), device)

    @classmethod
    def flat(cls, size: int, device: torch.device | str = "cpu") -> Self:
        """Return the layout of one plain vector."""
        return cls(("vector",), ((size,),), device)

    @cached_property
    def sizes(self) -> list[int]:
        """The number of entries in each tensor."""
        return [math.prod(shape) for shape in self.shapes]

    @cached_property
    def size(self) -> int:
        """The length of the vector."""
        return sum(self.sizes)

    def zeros(self) -> Tensor:
        """Return a new float32 vector of zeros."""
        return torch.zeros(self.size, dtype=torch.float32, device=self.device)

    def split(self, vector: Tensor) -> list[Tensor]:
        """Split a vector into views, one for each tensor and in its shape."""
        return [part.view(shape) for part, shape in zip(vector.split(self.sizes), self.shapes, strict=True)]
