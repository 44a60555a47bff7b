"""The modelled time of a pipeline's round: its schedule replayed, and then each stage's collectives."""

from collections.abc import Callable, Sequence
from itertools import groupby, pairwise

import numpy as np

from gradwire.pipeline.rows import StageRound
from gradwire.pipeline.settings import Schedule
from gradwire.timing.clock import Clock
from gradwire.timing.record import Round, Work

Pair = tuple[float, float]  # forward and backward


def replay(
    schedule: Schedule,
    sizes: Sequence[int],
    work: Sequence[Pair],
    travel: Sequence[Pair],
    latency_seconds: float,
) -> list[float]:
    """When each stage ends a batch. Its `work` and each boundary's `travel` are in seconds per example.

    Each direction of a link carries one micro-batch at a time, while the stages compute.
    """
    stages, free = len(work), [0.0] * len(work)
    links = [[0.0, 0.0] for _ in travel]
    for size, alike in groupby(sizes):
        count = len(list(alike))
        queues = [_order(schedule, count, stages - stage) for stage in range(stages)]
        arrivals = {(0, 0, n): 0.0 for n in range(count)} | {(stages - 1, 1, n): 0.0 for n in range(count)}
        while any(queues):
            for stage, queue in enumerate(queues):
                while queue and (stage, *queue[0]) in arrivals:
                    back, number = queue.pop(0)
                    free[stage] = max(free[stage], arrivals[stage, back, number]) + size * work[stage][back]
                    if 0 <= (link := stage - back) < stages - 1:
                        seconds = size * travel[link][back]
                        links[link][back] = max(links[link][back], free[stage]) + seconds
                        awaited = seconds or not back  # a frozen stage gets no gradient
                        arrival = links[link][back] + latency_seconds if awaited else 0.0
                        arrivals[stage + 1 - 2 * back, back, number] = arrival
    return free


def _order(schedule: Schedule, count: int, left: int) -> list[tuple[int, int]]:
    """(whether backward, micro-batch), for a stage that has `left` stages from it to the end."""
    ahead = min(left, count) if schedule == "1f1b" else count
    steps = [(0, n) for n in range(ahead)]
    for n in range(count):
        steps += [(1, n), (0, n + ahead)] if n + ahead < count else [(1, n)]
    return steps


class PipelineClock:
    """`clock` is the unsplit model's, and `shares` are the stages' parts of its FLOPs, forward and backward.

    Each stage has its worker's speed, and links of its worker's bandwidth to its neighbours and its replicas.
    """

    def __init__(
        self,
        clock: Clock,
        measured: Clock,
        shares: Sequence[Pair],
        schedule: Schedule,
        sizes: Callable[[int], Sequence[int]],
    ) -> None:
        self._clock, self._measured, self._shares = clock, measured, shares
        self._schedule, self._sizes = schedule, sizes

    def seconds(self, stages: Sequence[StageRound]) -> float:
        """Until the last stage has stepped. The stages' records are used up."""
        compute, population, number = self._clock.compute, self._clock.population, stages[0].record.number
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
                    (a.bytes_forward / examples / bandwidth, b.bytes_backward / examples / bandwidth)
                    for a, b in pairwise(stages)
                ]
                rates = [
                    self._rates(w, share, slowness) for w, share in zip(batch, self._shares, strict=True)
                ]
                sizes = self._sizes(batch[0].examples)
                ends = replay(self._schedule, sizes, rates, travel, self._clock.network.latency)
                data = batch[0].seconds[0] * compute.measured
                for work, end in zip(batch, ends, strict=True):
                    work.seconds[:3] = [data, end * compute.speedup, 0.0]
        return max(self._measured.seconds(stage.record) for stage in stages if not stage.idle)

    def _rates(self, work: Work, share: Pair, slowness: float) -> Pair:
        compute = self._clock.compute
        if compute.measured:
            return (
                work.seconds[1] / compute.speedup / work.examples,
                work.seconds[2] / compute.speedup / work.examples,
            )
        per_batch, per_example = compute.rates(self._clock.model.training_flops)
        seconds = (per_batch * work.batches / work.examples + per_example) * slowness
        return seconds * share[0], seconds * share[1]


def _works(record: Round) -> dict[int, list[Work]]:
    works: dict[int, list[Work]] = {}
    for collective in record.collectives:
        for worker, message in collective.messages.items():
            works.setdefault(worker, []).append(message.work)
    return works
