"""A finished round, as rows for the log."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from gradwire.comm.ledger import Account, merge
from gradwire.storage.table import Rows
from gradwire.timing import record
from gradwire.timing.clock import Clock


@dataclass
class Course:
    """What the simulation notes as a round goes on."""

    invited: set[int] = field(default_factory=set)
    cohort: set[int] = field(default_factory=set)  # those that reported
    received: Tensor | None = None  # the model as the workers got it, if the downlink compresses it
    skipped: bool = False
    aggregate_seconds: float = 0.0
    update_seconds: float = 0.0
    decided_seconds: float | None = None


def round_rows(
    number: int, accounts: list[Account], course: Course, in_step: bool, layerwise: bool, clock: Clock
) -> Rows:
    """The rows of the tables `train`, `collectives` and `messages`. The caller adds the round's `seconds`."""
    collectives, logged = merge(accounts)
    round = record.Round(
        number,
        collectives,
        in_step,
        course.aggregate_seconds,
        course.update_seconds,
        course.decided_seconds,
        layerwise,
    )
    handed = record.handed([collective.kind for collective in collectives], in_step, clock.network.topology)
    messages = [(m, hand) for c, hand in zip(collectives, handed, strict=True) for m in c.messages.values()]
    row = {
        "round": number,
        "bytes_up": sum(message.bytes_up for message, _ in messages),
        "bytes_down": sum(message.bytes_down for message, hand in messages if hand),
        "seconds": math.nan,
        "modelled_seconds": clock.seconds(round),
        "examples": sum(message.work.examples for message, _ in messages),
        "cohort": len(course.cohort),
        "skipped": int(course.skipped),
        "in_step": int(in_step),
        "layerwise": int(layerwise),
        "aggregate_seconds": course.aggregate_seconds,
        "update_seconds": course.update_seconds,
        "decided_seconds": math.nan if course.decided_seconds is None else course.decided_seconds,
    }
    if taken := sorted(row.keys() & logged.keys()):
        raise ValueError(f'the column "{taken[0]}" is the engine\'s own: log the value under another name')
    train = {name: [value] for name, value in (row | {"lr": math.nan} | logged).items()}
    return {"train": train, **record.tables(number, collectives)}
