"""Deep Gradient Compression (Lin et al., 2018), with plain momentum and an exact top-k.

It has all four of the paper's parts: momentum correction, local clipping, momentum factor masking and
warm-up. Indices take 4 bytes, where the paper sends 2-byte run lengths.
"""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from gradwire import (
    Aggregator,
    BelowOne,
    Codec,
    ConfigError,
    Echo,
    Feedback,
    Footprint,
    Fraction,
    Group,
    Layout,
    Natural,
    Payload,
    PerWorker,
    Positive,
    Settings,
    kernels,
)
from gradwire_algorithms.aggregators.clipping import clipped
from gradwire_algorithms.aggregators.feedback import log_residual
from gradwire_algorithms.compressors.topk import TopK

WARMUP_RATIOS = (1 / 4, 1 / 16, 1 / 64, 1 / 256)


@dataclass(frozen=True)
class DGC(Aggregator):
    """Each worker applies momentum and accumulates the result, then sends and clears its largest entries."""

    ratio: Fraction = 0.001
    momentum: BelowOne = 0.9  # in place of the algorithm's
    clip: Positive | None = None  # the largest norm of one worker's gradient
    warmup: Natural = 0  # rounds, in four equal stages that send a quarter as much each
    per_layer: bool = True

    @property
    def layerwise(self) -> bool:
        return self.per_layer and not self.clip

    def check_with(self, settings: Settings) -> None:
        if isinstance(settings.aggregator, Feedback):
            raise ConfigError("cannot wrap dgc, which already keeps what it does not send.", "feedback")
        if settings.algorithm.sends != "gradients":
            raise ConfigError(
                "dgc applies momentum to gradients, and this algorithm sends steps. "
                'Use "topk" with feedback = "ef".'
            )
        if self.momentum and _has_momentum(settings.algorithm.table()):
            raise ConfigError(
                "would be applied on top of the algorithm's own momentum. Set one of them to 0.", "momentum"
            )

    def footprint(self) -> Footprint:
        return Footprint(kept=2)

    def aggregate(
        self, group: Group, update: PerWorker[Tensor], layout: Layout, echo: Echo | None = None
    ) -> Tensor:
        group.total_weight()  # a round that will be skipped must not reach the workers' state
        velocity, residual = group.local("velocity", layout.zeros), group.local("residual", layout.zeros)
        before = group.state.setdefault("before", group.round - 1)  # the warm-up restarts when the state does
        topk = TopK(ratio=self._ratio(group.round - before))
        codec = Codec(topk, group, layout)
        sizes = layout.sizes if self.per_layer else [layout.size]

        def send(worker: int) -> Payload:
            gradient = clipped(update(worker), self.clip) if self.clip else update(worker)
            u = velocity[worker].mul_(self.momentum).add_(gradient)
            v = residual[worker].add_(u)
            layers = zip(v.split(sizes), accumulate(sizes, initial=0), strict=False)
            indices = torch.cat([start + kernels.top_indices(x, topk.count(len(x))) for x, start in layers])
            payload = indices.int(), v[indices]
            u[indices] = v[indices] = 0
            log_residual(group, v)
            if echo:
                echo(worker, codec(worker, payload))
            return payload

        return group.mean(send, codec)

    def _ratio(self, round: int) -> float:
        if round > self.warmup:
            return self.ratio
        return max(WARMUP_RATIOS[(round - 1) * len(WARMUP_RATIOS) // self.warmup], self.ratio)


def _has_momentum(table: dict[str, object]) -> bool:
    """Whether an algorithm's table, or its optimizer's within it, sets a momentum."""
    return any(
        _has_momentum(value) if isinstance(value, dict) else key.endswith("momentum") and bool(value)
        for key, value in table.items()
    )
