"""Synchronous data-parallel SGD (Robbins and Monro, 1951; Goyal et al., 2017), with any optimizer on the server."""

from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from gradwire import (
    Algorithm,
    BelowOne,
    Footprint,
    Group,
    NonNegative,
    Optimizer,
    PerWorker,
    PlainSGD,
    Positive,
    Schedule,
    Simulation,
)
from gradwire_algorithms.training.schedules import Constant, Scaling, scale


@dataclass(frozen=True, kw_only=True)
class SGD(Algorithm):
    """Each worker sends the gradient of one batch, and the server steps along their plain mean."""

    lr: Positive = 0.1
    scale_lr: Scaling = False
    momentum: BelowOne = 0.0
    nesterov: bool = False
    weight_decay: NonNegative = 0.0
    optimizer: Optimizer = field(default_factory=PlainSGD)
    schedule: Schedule = field(default_factory=Constant)
    # Workers send m ← β m + (1 − β) g in place of g (Karimireddy et al., 2021).
    worker_momentum: BelowOne = 0.0

    def check(self) -> None:
        _ = self._optimizer

    def footprint(self) -> Footprint:
        return Footprint(kept=bool(self.worker_momentum))

    def round(self, sim: Simulation) -> None:
        lr = self.lr * scale(self.scale_lr, sim) * self.schedule(sim)
        sim.log("lr", lr)
        group = sim.sample()
        gradient = sim.gradients(group)
        mean = sim.aggregate(
            group, self._smoothed(sim, group, gradient) if self.worker_momentum else gradient
        )
        self._optimizer.step(
            sim.model.weights, mean, lr, sim.state.setdefault("optimizer", {}), sim.model.layout
        )

    def _smoothed(self, sim: Simulation, group: Group, gradient: PerWorker[Tensor]) -> PerWorker[Tensor]:
        momentum = group.local("momentum", sim.model.layout.zeros)
        return lambda worker: momentum[worker].lerp_(gradient(worker), 1 - self.worker_momentum)

    @cached_property
    def _optimizer(self) -> Optimizer:
        return self.optimizer.given(
            momentum=self.momentum, nesterov=self.nesterov, weight_decay=self.weight_decay
        )
