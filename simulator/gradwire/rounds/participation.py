"""Which workers are invited to a round, and which report in time. Neither depends on measured time."""

from collections.abc import Callable
from typing import NamedTuple

from gradwire.randomness import numpy_rng
from gradwire.settings.settings import Settings


class Turnout(NamedTuple):
    """A round's workers, and when the server stopped waiting, if the planned times decided that."""

    invited: list[int]
    reported: list[int]
    seconds: float | None


def turnout(settings: Settings, round: int, planned_seconds: Callable[[int], float]) -> Turnout:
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
