"""The modelled time of a pipeline's round: its schedule replayed, and then each stage's collectives."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from gradwire.pipeline.rows import StageRound
from gradwire.timing.clock import Clock
from gradwire.timing.record import RoundRecord, Work
from gradwire.timing.stages import Schedule, stage_ends, timetable

Pair = tuple[float, float]  # forward and backward


def round_seconds(
    stages: Sequence[StageRound],
    clock: Clock,
    shares: Sequence[Pair],
    schedule: Schedule,
    sizes: Callable[[int], Sequence[int]],
) -> float:
    """Return the time until every stage has stepped. This overwrites the times in the stages' records.

    `clock` is the unsplit model's, and `shares` are the stages' parts of its FLOPs. `sizes` gives a batch's
    micro-batches. Each stage has its worker's speed, and links of its worker's bandwidth to its neighbours.
    """
    compute, population, number = clock.compute, clock.population, stages[0].record.number
    works = [_works(stage.record) for stage in stages]
    examples = sum(work.examples for each in works[0].values() for work in each)
    for worker in works[0]:
        slowness = float(population.slowness(np.array([number]), np.array([[worker]]))[0, 0])
        for each in works:
            for work in each[worker]:
                work.seconds = [slowness * seconds for seconds in work.seconds]
        bandwidth = float(np.minimum(*population.links(np.array([[worker]])))[0, 0])
        batches = ([work for work in each[worker] if work.examples] for each in works)
        for batch in zip(*batches, strict=True):
            travel = [
                (a.bytes_forward / examples / bandwidth, b.bytes_backward / examples / bandwidth or None)
                for a, b in pairwise(stages)
            ]
            rates = [_rates(clock, work, share, slowness) for work, share in zip(batch, shares, strict=True)]
            steps = timetable(schedule, sizes(batch[0].examples), rates, travel, clock.network.latency)
            data = batch[0].seconds[0] * compute.measured
            for work, end in zip(batch, stage_ends(steps), strict=True):
                work.seconds[:3] = [data, end * compute.speedup, 0.0]
    return max(clock.as_recorded.seconds(stage.record) for stage in stages if not stage.idle)


def _rates(clock: Clock, work: Work, share: Pair, slowness: float) -> Pair:
    """Return a stage's forward and backward seconds per example."""
    compute = clock.compute
    if compute.measured:
        return work.seconds[1] / compute.speedup / work.examples, work.seconds[
            2
        ] / compute.speedup / work.examples
    per_batch, per_example = compute.rates(clock.model.training_flops)
    seconds = (per_batch * work.batches / work.examples + per_example) * slowness
    return seconds * share[0], seconds * share[1]


def _works(record: RoundRecord) -> dict[int, list[Work]]:
    works: dict[int, list[Work]] = {}
    for collective in record.collectives:
        for worker, message in collective.messages.items():
            works.setdefault(worker, []).append(message.work)
    return works
