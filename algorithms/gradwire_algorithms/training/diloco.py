"""DiLoCo (Douillard et al., 2023): a preset of FedAvg with the paper's inner and outer optimizers.

AdamW has torch's defaults, and the rate has no warm-up unless `schedule` gives one.
"""

from dataclasses import dataclass, field
from typing import ClassVar

from gradwire import BelowOne, Optimizer, Positive
from gradwire_algorithms.training.fedavg import FedAvg


@dataclass(frozen=True, kw_only=True)
class DiLoCo(FedAvg):
    """500 local steps of AdamW, whose state the workers keep, and Nesterov momentum on the server."""

    default_steps: ClassVar[int | None] = 500

    lr: Positive = 4e-4
    optimizer: Optimizer = field(default_factory=lambda: Optimizer.build("adamw"))
    keep_optimizer: bool = True
    weighted: bool = False
    server_lr: Positive = 0.7
    server_momentum: BelowOne = 0.9
    server_nesterov: bool = True
