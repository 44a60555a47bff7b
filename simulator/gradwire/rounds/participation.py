"""Who is invited to a round, and who reports in time. Measured time decides none of it."""

import fractions
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, NamedTuple

from annotated_types import Ge

from gradwire.config.options import BelowOne, Options
from gradwire.config.units import Seconds
from gradwire.errors import ConfigError
from gradwire.randomness import numpy_rng

if TYPE_CHECKING:
    from gradwire.rounds.settings import Settings


@dataclass(frozen=True)
class Participation(Options):
    """The `[participation]` table."""

    dropout: BelowOne = 0.0  # the chance that an invited worker never reports
    over_selection: Annotated[float, Ge(1)] = 1.0  # invite this many times the cohort, and take the fastest
    deadline: Seconds | None = None  # later reports are left out

    def invitations(self, cohort: int) -> int:
        """How many workers are invited to fill a cohort."""
        return math.ceil(fractions.Fraction(str(self.over_selection)) * cohort)

    def check_with(self, settings: "Settings") -> None:
        """Raise `ConfigError` if this does not fit the other settings."""
        if self.deadline is not None and not self.deadline:
            raise ConfigError('is 0, which no worker can meet. For no deadline, write "none".', "deadline")
        if self.over_selection > 1 and settings.sampling == "poisson":
            raise ConfigError(
                'fills a cohort of fixed size, so it needs sampling = "uniform".', "over_selection"
            )
        if (invited := self.invitations(settings.cohort_size)) > settings.workers:
            problem = f"invites {invited} workers, but there are {settings.workers}. Set a smaller cohort."
            raise ConfigError(problem, "over_selection")


class Turnout(NamedTuple):
    """A round's workers, and when the server stopped waiting, if the planned times decided that."""

    invited: list[int]
    reported: list[int]
    seconds: float | None


def turnout(settings: "Settings", round: int, planned_seconds: Callable[[int], float]) -> Turnout:
    """Draw a round's workers, in a time that does not grow with the population."""
    rules, workers, wanted = settings.participation, settings.workers, settings.cohort_size
    if settings.everyone_takes_part:
        return Turnout(list(range(workers)), list(range(workers)), None)

    rng = numpy_rng(settings.seed, "cohort", round)
    if settings.sampling == "poisson":  # the same as a coin for each worker
        wanted = int(rng.binomial(workers, wanted / workers))
    invited: list[int] = rng.choice(workers, rules.invitations(wanted), replace=False).tolist()
    alive = [
        worker
        for worker, draw in zip(invited, rng.random(len(invited)), strict=True)
        if draw >= rules.dropout
    ]
    if rules.deadline is None and rules.over_selection == 1:
        return Turnout(invited, alive, None)

    # The sort is stable, so equal times are settled by the order of the draw and favour no id.
    seconds = {worker: planned_seconds(worker) for worker in alive}
    in_time = [worker for worker in alive if rules.deadline is None or seconds[worker] <= rules.deadline]
    reported = sorted(in_time, key=seconds.__getitem__)[:wanted]
    if len(reported) < wanted and rules.deadline is not None:
        return Turnout(invited, reported, float(rules.deadline))
    return Turnout(invited, reported, max((seconds[worker] for worker in reported), default=0.0))
