"""The `[compute]` table."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

from annotated_types import Ge, Le

from gradwire.config.options import NonNegative, Options, Positive
from gradwire.config.units import Seconds
from gradwire.errors import ConfigError
from gradwire.timing.network import Spread

ASSUMED_FLOPS_PER_SECOND = 1e11  # about one CPU core: for plans, when no time is stated


@dataclass(frozen=True)
class Compute(Options):
    """How fast the modelled workers are. By default, each is as fast as it was measured to be."""

    rival_keys: ClassVar = (("seconds_per_batch", "flops_per_second"),)

    seconds_per_batch: NonNegative | Seconds | None = None  # replaces the measured time of training
    flops_per_second: Positive | None = None  # likewise: by the FLOPs of a batch's two passes
    speedup: Positive = 1.0  # divides every measured time, the server's too

    speed_spread: Spread = 0.0  # each worker's speed is multiplied by a log-normal factor with median 1
    workers_file: Path | None = None  # a CSV table of speeds and bandwidths

    stragglers: Annotated[float, Ge(0), Le(1)] = 0.0  # the chance that a worker straggles in a round
    straggler_slowdown: Annotated[float, Ge(1)] = 4.0

    def check(self) -> None:
        if self.seconds_per_batch is not None and self.flops_per_second is not None:
            raise ConfigError("cannot be given together with seconds_per_batch.", "flops_per_second")

    @property
    def measured(self) -> bool:
        """Whether the clock charges training at its measured time."""
        return self.seconds_per_batch is None and self.flops_per_second is None

    def rates(self, training_flops: int) -> tuple[float, float]:
        """Return the planned seconds of training per batch and per example. They use no measurement."""
        if self.seconds_per_batch is not None:
            return float(self.seconds_per_batch), 0.0
        return 0.0, training_flops / (self.flops_per_second or ASSUMED_FLOPS_PER_SECOND * self.speedup)
