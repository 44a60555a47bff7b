"""What the sparsifiers share: how many entries they keep, and a second compressor for the kept values.

A sparsifier followed by a quantiser is the composition of Qsparse-local-SGD (Basu et al., 2019).
"""

import fractions
import math
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Generator, Tensor

from gradwire import Compressor, ConfigError, Count, Fraction, GradwireError, Payload

DEFAULT_RATIO = 0.01


@dataclass(frozen=True)
class Sparsifier(Compressor):
    """Sends some of the entries: by default their 4-byte indices, and then their values."""

    values: Compressor | None = field(default=None, kw_only=True)  # default: float32, as they are

    def check(self) -> None:
        if self.values and self.values.per_layer:
            raise ConfigError('the kept values have no layers. Set it beside "values".', "values.per_layer")

    @abstractmethod
    def select(self, x: Tensor, rng: Generator) -> Tensor:
        """Return the indices to keep, without duplicates."""

    def encode(self, x: Tensor, rng: Generator) -> Payload:
        if len(x) > 2**31:
            raise GradwireError(f"4-byte indices cannot address {len(x):,} entries. Set per_layer = true.")
        indices = self.select(x, rng)
        return indices.int(), *self.encode_values(x[indices], rng)

    def entries(self, payload: Payload, size: int, rng: Generator) -> tuple[Tensor, Tensor]:
        """Return the indices and values that a payload encodes."""
        return payload[0].long(), self.decode_values(payload[1:], len(payload[0]), rng)

    def encode_values(self, kept: Tensor, rng: Generator) -> Payload:
        return self.values.encode(kept, rng) if self.values else (kept,)

    def decode_values(self, payload: Payload, count: int, rng: Generator) -> Tensor:
        return self.values.decode(payload, count, rng) if self.values else payload[0]

    def decode(self, payload: Payload, size: int, rng: Generator) -> Tensor:
        indices, values = self.entries(payload, size, rng)
        return values.new_zeros(size).index_copy_(0, indices, values)

    def decode_into(self, total: Tensor, payload: Payload, weight: int, rng: Generator) -> None:
        indices, values = self.entries(payload, len(total), rng)
        total.index_add_(0, indices, values.to(torch.float64) * weight)


@dataclass(frozen=True)
class KSparsifier(Sparsifier):
    """Keeps a set number of entries: `k`, or the share `ratio` of them."""

    rival_keys: ClassVar = (("k", "ratio"),)

    k: Count | None = None
    ratio: Fraction | None = None

    def check(self) -> None:
        super().check()
        if self.k is not None and self.ratio is not None:
            raise ConfigError(
                'cannot be given together with "ratio". Leave one out, or set it to "none".', "k"
            )

    def count(self, size: int) -> int:
        """Return how many of `size` entries are kept. A ratio rounds up."""
        if self.k is not None:
            return min(self.k, size)
        # Read as the decimal that was typed: in floats, 100 × 0.55 is above 55.
        return math.ceil(fractions.Fraction(str(self.ratio or DEFAULT_RATIO)) * size)
