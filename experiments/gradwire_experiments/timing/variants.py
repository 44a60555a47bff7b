"""Rounds that did not happen: with another number of workers, or without compression."""

from dataclasses import replace

import numpy as np

from gradwire.timing.record import PHASES
from gradwire.timing.rounds import Ints, Leg, Rounds


def resized(rounds: Rounds, factor: float, population: int) -> Rounds:
    """Return the rounds with `factor` times the workers, who take the logged work and payloads in turn."""
    return replace(rounds, legs=[_resized(s, rounds.numbers, factor, population) for s in rounds.legs])


def _resized(leg: Leg, numbers: Ints, factor: float, population: int) -> Leg:
    before = leg.workers.shape[1]
    count = max(round(before * factor), 1)
    population = max(population, count)
    workers = np.sort((leg.workers[:, :1] + np.arange(count) * population // count) % population)
    # Each round starts one worker further on, so that a few workers stand for all that were logged.
    cells = np.arange(len(numbers))[:, None], (numbers[:, None] + np.arange(count)) % before
    up, down = leg.bytes_up[cells], leg.bytes_down[cells]
    span = np.ceil(leg.span * count / before)
    if leg.kind == "all_gather":
        down = up.sum(1, keepdims=True) - up
    elif leg.kind == "exchange" and count == 1:
        up, down = 0 * up, 0 * down
    elif leg.span.any():  # a sum of integers takes as many bits as its span
        bits, new_bits = (np.maximum(np.frexp(each)[1], 1)[:, None] for each in (leg.span, span))
        down = np.ceil(8 * down // bits * new_bits / 8)
    work = leg.batches[cells], leg.examples[cells], leg.seconds[:, *cells]
    decode_seconds = leg.decode_seconds * count / before
    return Leg(leg.kind, leg.label, workers, up, down, *work, decode_seconds, span)


def uncompressed(rounds: Rounds, model_bytes: int) -> Rounds:
    """Return the rounds with one dense all-reduce in place of the aggregator, and no encoding or decoding."""
    inner = [leg for leg in rounds.legs if made_by_aggregator(leg)]
    legs: list[Leg] = []
    for leg in rounds.legs:
        whole, nothing = np.full(leg.workers.shape, float(model_bytes)), 0 * leg.span
        if leg.kind == "downlink":
            if not legs:  # it stood for the model; a later one stands for the all-reduce's result
                legs.append(replace(leg, kind="model", bytes_down=whole))
        elif not made_by_aggregator(leg):
            legs.append(leg)
        elif leg is inner[0]:
            alike = [other for other in inner if other.workers.shape == leg.workers.shape]
            batches, examples, seconds = (
                np.sum([getattr(other, name) for other in alike], 0)
                for name in ("batches", "examples", "seconds")
            )
            seconds[PHASES.index("encode")] = 0
            work = batches, examples, seconds, nothing, nothing
            legs.append(Leg("all_reduce", leg.label, leg.workers, whole, whole, *work))
    return replace(rounds, legs=legs, layerwise=True, aggregate_seconds=0 * rounds.aggregate_seconds)


def made_by_aggregator(leg: Leg) -> bool:
    """Whether the run's aggregator made this collective."""
    return leg.label.partition("/")[0] == "aggregator"
