"""When each stage works on each micro-batch: GPipe (Huang et al., 2019) and 1F1B (Narayanan et al., 2021)."""

from collections import deque
from collections.abc import Sequence
from typing import Literal, NamedTuple

from gradwire_algorithms.planning.costs import Schedule

Kind = Literal["forward", "backward", "all-reduce"]


class Step(NamedTuple):
    stage: int
    kind: Kind
    microbatch: int
    start: float
    end: float


def timetable(
    schedule: Schedule, microbatches: int, seconds: Sequence[tuple[float, float, float]]
) -> list[Step]:
    """One batch. `seconds` has each stage's forward pass, backward pass and all-reduce, transfers included."""
    stages = len(seconds)
    queues = [
        _order(microbatches, microbatches if schedule == "gpipe" else stages - stage)
        for stage in range(stages)
    ]
    steps: dict[tuple[int, Kind, int], Step] = {}
    free = [0.0] * stages
    while any(queues):
        for stage, queue in enumerate(queues):
            while queue:
                kind, microbatch = queue[0]
                source = stage - 1 if kind == "forward" else stage + 1
                awaited = steps.get((source, kind, microbatch))
                if 0 <= source < stages and not awaited:
                    break
                start = max(free[stage], awaited.end if awaited else 0.0)
                free[stage] = start + seconds[stage][kind == "backward"]
                steps[stage, kind, microbatch] = Step(stage, kind, microbatch, start, free[stage])
                queue.popleft()
    reductions = [
        Step(s, "all-reduce", 0, free[s], free[s] + own[2]) for s, own in enumerate(seconds) if own[2]
    ]
    return sorted([*steps.values(), *reductions], key=lambda step: (step.stage, step.start))


def _order(microbatches: int, in_flight: int) -> deque[tuple[Kind, int]]:
    """Forward passes until `in_flight` are held, and then a backward pass before each further one."""
    order: deque[tuple[Kind, int]] = deque(("forward", m) for m in range(min(in_flight, microbatches)))
    for microbatch in range(microbatches):
        order.append(("backward", microbatch))
        if microbatch + in_flight < microbatches:
            order.append(("forward", microbatch + in_flight))
    return order
