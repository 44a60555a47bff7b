"""A method's runs as one curve: the mean over its seeds, with their range."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import numpy as np

from gradwire.timing.rounds import Floats
from gradwire_experiments.report.comparison import Comparison
from gradwire_experiments.report.methods import Method
from gradwire_experiments.report.runs import Run
from gradwire_experiments.results import labels

MOST_LINES = 10
_MOST_POINTS = 400


@dataclass(frozen=True)
class Curve:
    """A method's line in a figure. `x` has `round`, `bytes` and `seconds`; `low` and `high` span the seeds."""

    x: dict[str, Floats]
    mean: Floats
    low: Floats
    high: Floats


def drawn_runs(method: Method) -> list[Run]:
    """Return the method's finished seeds or, if there are none, the one run that has come furthest."""
    return method.chosen.finished or [max(method.chosen.runs, key=lambda run: run.totals.get("round", 0))]


def legend_text(method: Method) -> str:
    """Return the method's label, with a warning if its line is not the mean of all its seeds."""
    done, count = len(method.chosen.finished), len(method.chosen.runs)
    if not done:
        return f"{method.label} [{drawn_runs(method)[0].status}]"
    return method.label + f" [{done} of {count} seeds]" * (done < count)


def curve(
    comparison: Comparison, method: Method, table: Literal["evaluations", "training_losses"], column: str
) -> Curve | None:
    """Average a column over the method's seeds, at their common rounds. One that has ended keeps its last values."""
    tables = [own for run in drawn_runs(method) if column in (own := getattr(run, table))]
    if not tables:
        return None
    rounds = reduce(np.union1d, [own["round"] for own in tables])
    for own in tables:
        rounds = rounds[np.isin(rounds, own["round"]) | (rounds > own["round"][-1])]
    rounds = rounds[np.unique(np.linspace(0, len(rounds) - 1, _MOST_POINTS).round().astype(int))]
    picks = [(own, np.searchsorted(own["round"][:-1], rounds)) for own in tables]
    values = np.array([own[column][rows] for own, rows in picks], np.float64)
    values[~(np.abs(values) < 1e100)] = np.nan  # a gap in the line
    if np.isnan(mean := values.mean(0)).all():
        return None
    x = {
        "round": rounds.astype(np.float64),
        "bytes": np.mean([comparison.counted_bytes(own)[rows] for own, rows in picks], 0),
        "seconds": np.mean([own["modelled_seconds"][rows] for own, rows in picks], 0),
    }
    return Curve(x, mean, values.min(0), values.max(0))


def drawn_methods(comparison: Comparison) -> list[Method]:
    """Choose as many methods as a figure can hold: the best of each family first, then the next best."""
    sign, turns = -comparison.metric.sign, dict[str, int]()
    means = [np.inf if row["mean"] is None else sign * row["mean"] for row in comparison.rows]
    ranked: list[tuple[int, int, int]] = []
    for n in sorted(range(len(means)), key=means.__getitem__):
        family = labels.family(comparison.methods[n].config)
        turns[family] = turns.get(family, 0) + 1
        ranked.append((turns[family], len(ranked), n))
    return [comparison.methods[n] for n in sorted(n for *_, n in sorted(ranked)[:MOST_LINES])]


def frontier(points: Sequence[tuple[float, float]], rises: bool) -> list[int]:
    """Return the indices of the (bytes, score) points that no other beats in both, by rising bytes."""
    sign, best, found = 1 if rises else -1, -np.inf, []
    for n in sorted(range(len(points)), key=lambda n: (points[n][0], -sign * points[n][1])):
        if sign * points[n][1] > best:
            best = sign * points[n][1]
            found.append(n)
    return found
