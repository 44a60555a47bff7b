"""What the contracts of several kinds of plugin have in common."""

from dataclasses import dataclass
from typing import Any

# These three hold plugins and call them, so the contracts cannot import them. A plugin annotates with the real ones.
AnySettings = Any  # gradwire.Settings
AnyRound = Any  # gradwire.Round
AnySimulation = Any  # gradwire.Simulation


@dataclass(frozen=True)
class Footprint:
    """Memory per worker, in vectors of the model's size. It is used only to estimate whether a run fits."""

    kept: float = 0  # from round to round, in `group.local`
    held: float = 0  # during a round, by the worker's own process: `group.run`
    gathered: float = 0  # during a round, by every process: `group.gather`
