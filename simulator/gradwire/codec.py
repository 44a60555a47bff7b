"""A compressor at work in one round: with its random streams, and layer by layer on request."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Generator, Tensor

from gradwire.layout import Layout

if TYPE_CHECKING:
    from gradwire.group import Group
    from gradwire.plugins import Compressor, Echo, Payload, PerWorker


class Codec:
    """Encodes each worker's vector, and decodes it when called. The worker `None` is the server."""

    def __init__(self, compressor: Compressor, group: Group, layout: Layout) -> None:
        self.layout = layout
        self._compressor, self._group = compressor, group
        self._sizes = [size for size in layout.sizes if size] if compressor.per_layer else [layout.size]

    def encode(self, worker: int | None, x: Tensor) -> Payload:
        """The worker's message for `x`."""
        pieces = enumerate(x.split(self._sizes))
        payloads = [self._compressor.encode(piece, self._rng(worker, layer)) for layer, piece in pieces]
        for payload in payloads:
            if not isinstance(payload, tuple) or not all(isinstance(part, Tensor) for part in payload):
                raise TypeError(f"{type(self._compressor).__name__}.encode must return a tuple of tensors")
            if self._compressor.summable and len(payload) != 1:
                raise TypeError(f"a summable compressor's payload is one tensor, not {len(payload)}")
            if len(payload) != len(payloads[0]):
                raise TypeError("with per_layer, every layer's payload must have the same number of tensors")
        return tuple(part for payload in payloads for part in payload)

    def sender(self, update: PerWorker[Tensor], echo: Echo | None = None) -> PerWorker[Payload]:
        """Each worker's message for its update, echoed on request."""

        def send(worker: int) -> Payload:
            payload = self.encode(worker, update(worker))
            if echo:
                echo(worker, self(worker, payload))
            return payload

        return send

    def __call__(self, worker: int | None, payload: Payload) -> Tensor:
        """The vector that the worker's message stands for."""
        pieces = []
        for size, (part, rng) in zip(self._sizes, self._layers(worker, payload), strict=True):
            piece = self._compressor.decode(part, size, rng)
            if piece.shape != (size,) or piece.dtype != torch.float32:
                raise TypeError(
                    f"{type(self._compressor).__name__}.decode must return {size} float32 entries, "
                    f"not {piece.dtype} of shape {tuple(piece.shape)}"
                )
            pieces.append(piece)
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]

    def add_into(self, total: Tensor, worker: int, payload: Payload, weight: int) -> None:
        """`total += weight * self(worker, payload)`, without the vector in between."""
        for piece, (part, rng) in zip(total.split(self._sizes), self._layers(worker, payload), strict=True):
            self._compressor.decode_into(piece, part, weight, rng)

    def _layers(self, worker: int | None, payload: Payload) -> Iterator[tuple[Payload, Generator]]:
        count = len(payload) // len(self._sizes)
        for layer in range(len(self._sizes)):
            yield payload[layer * count : (layer + 1) * count], self._rng(worker, layer)

    def _rng(self, worker: int | None, layer: int) -> Generator:
        return self._group.rng(f"compress {layer}", None if self._compressor.summable else worker)
