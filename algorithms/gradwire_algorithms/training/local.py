"""What the algorithms with local steps share: how many steps a worker takes, and with which optimizer."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal

from torch import Tensor

from gradwire import (
    Algorithm,
    BelowOne,
    ConfigError,
    Correction,
    Count,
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
class LocalTraining(Algorithm):
    """Workers train on their own for a while. Options without the prefix `server_` are the workers'."""

    sends: ClassVar[Literal["gradients", "steps"]] = "steps"
    default_steps: ClassVar[int | None] = None  # if neither length is given; None is one epoch

    lr: Positive = 0.1
    scale_lr: Scaling = False
    local_steps: Count | None = None
    local_epochs: Count | None = None
    momentum: BelowOne = 0.0
    nesterov: bool = False
    weight_decay: NonNegative = 0.0
    local_optimizer: Optimizer = field(default_factory=PlainSGD)
    keep_optimizer: bool = False  # whether a worker keeps its optimizer's state from round to round
    schedule: Schedule = field(default_factory=Constant)

    def check(self) -> None:
        if self.local_steps and self.local_epochs:
            raise ConfigError('cannot be given together with "local_epochs". Leave one out.', "local_steps")
        _ = self.worker_optimizer

    def footprint(self) -> Footprint:
        optimizer = self.worker_optimizer
        moments = bool(optimizer.momentum) if isinstance(optimizer, PlainSGD) else 2
        return Footprint(kept=self.keep_optimizer * moments)

    def batches_per_round(self, batches: int) -> int:
        if self.local_epochs:
            return self.local_epochs * batches
        return self.local_steps or self.default_steps or batches

    def rate(self, sim: Simulation) -> float:
        """The workers' learning rate in this round, which goes into the log."""
        lr = self.lr * scale(self.scale_lr, sim) * self.schedule(sim)
        sim.log("lr", lr)
        return lr

    def train(
        self,
        sim: Simulation,
        group: Group,
        lr: float,
        correction: Correction | None = None,
        at: PerWorker[Tensor] | None = None,
    ) -> PerWorker[Tensor]:
        """Each worker's weights before its steps, minus its weights after them."""
        state: PerWorker[dict[str, Any]] | None = None
        if self.keep_optimizer:
            state = group.local("optimizer", dict[str, Any]).__getitem__
        return sim.local_updates(
            group, lr, optimizer=self.worker_optimizer, state=state, correction=correction, at=at
        )

    @cached_property
    def worker_optimizer(self) -> Optimizer:
        """`local_optimizer`, with the momentum and the weight decay."""
        return self.local_optimizer.given(
            momentum=self.momentum, nesterov=self.nesterov, weight_decay=self.weight_decay
        )
