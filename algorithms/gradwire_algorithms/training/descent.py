"""What the algorithms share: a learning rate, its schedule, and an optimizer that steps along gradients."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Literal

from gradwire import (
    Algorithm,
    BelowOne,
    ConfigError,
    NonNegative,
    Optimizer,
    PlainSGD,
    Positive,
    Round,
    Schedule,
)
from gradwire_algorithms.training.schedules import Constant


class UsualRate(float):
    """Marks the default of `lr` or `X_lr`, which the default rate of `optimizer` or `X_optimizer` overrides."""


@dataclass(frozen=True, kw_only=True)
class Descent(Algorithm):
    """The base of gradient-descent algorithms. Its options are the server's in `sgd`, and otherwise the workers'."""

    lr: Positive = UsualRate(0.1)
    scale_lr: bool | Literal["sqrt"] = False  # by the workers of a round (Goyal et al., 2017), or their root
    momentum: BelowOne = 0.0
    nesterov: bool = False
    weight_decay: NonNegative | None = None  # default: the optimizer's own
    optimizer: Optimizer = field(default_factory=PlainSGD)
    schedule: Schedule = field(default_factory=Constant)

    def __post_init__(self) -> None:
        rates = [field.name for field in fields(self) if isinstance(field.default, UsualRate)]
        stated = {key: not isinstance(getattr(self, key), UsualRate) for key in rates}
        object.__setattr__(self, "_stated_rates", stated)
        super().__post_init__()
        for key in (key for key in rates if not stated[key]):
            optimizer: Optimizer = getattr(self, key.removesuffix("lr") + "optimizer")
            try:
                object.__setattr__(self, key, optimizer.default_lr() or float(getattr(self, key)))
            except ConfigError as error:
                raise error.within(key) from None

    def stated_keys(self) -> dict[str, bool]:
        return dict(vars(self)["_stated_rates"])

    def check(self) -> None:
        _ = self.whole_optimizer

    def rate(self, sim: Round) -> float:
        """Return this round's learning rate, and log it."""
        workers = sim.settings.cohort_size if self.scale_lr else 1
        lr = self.lr * (math.sqrt(workers) if self.scale_lr == "sqrt" else workers) * self.schedule(sim)
        sim.log("lr", lr)
        return lr

    @cached_property
    def whole_optimizer(self) -> Optimizer:
        """`optimizer`, with the momentum and the weight decay."""
        optimizer = self.optimizer.given(
            momentum=self.momentum, nesterov=self.nesterov, weight_decay=self.weight_decay
        )
        if self.weight_decay == 0:  # `given` leaves out zeros, but AdamW decays unless it is told not to
            with suppress(ConfigError):  # an optimizer without that option
                return Optimizer.build({"weight_decay": 0.0} | optimizer.table())
        return optimizer
