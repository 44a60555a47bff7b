"""The numbers of a report: a row for each method."""

import json
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gradwire.storage.table import Columns
from gradwire.task.metrics import Metric
from gradwire_experiments.report.methods import LEARNING_RATES, Method, methods
from gradwire_experiments.report.runs import AS_LOGGED, COSTS, Run, TimingOptions
from gradwire_experiments.report.selection import tuned_keys
from gradwire_experiments.results.metric import choose, combined, first_at_target, parse_target

Row = dict[str, Any]

TRAFFIC = {"up": ("bytes_up",), "down": ("bytes_down",), "both": ("bytes_up", "bytes_down")}
_TARGET_SHARE = 0.95  # of the best method's accuracy


@dataclass(frozen=True)
class Comparison:
    """The methods that a report compares. `traffic` is a key of `TRAFFIC`, and says which bytes count."""

    runs: list[Run]
    methods: list[Method]
    repeats: list[Run]
    metrics: tuple[Metric, ...]  # all that the runs' logs list
    metric: Metric  # the one that ranks the methods
    target: float | None
    traffic: str
    timing: TimingOptions

    def counted_bytes(self, costs: Mapping[str, Any]) -> Any:
        """Add up the bytes that `traffic` counts, from a run's totals or from its columns."""
        return sum(costs[name] for name in TRAFFIC[self.traffic])

    @cached_property
    def tuned_keys(self) -> list[str]:
        """The tuned keys that are worth a column: the learning rate, and any other that varies."""
        values: dict[str, set[str]] = {}
        for candidate in (each for method in self.methods for each in method.candidates):
            for key, value in candidate.values.items():
                values.setdefault(key, set()).add(json.dumps(value))
        return [key for key, seen in values.items() if len(seen) > 1 or key == LEARNING_RATES[0]]

    @cached_property
    def rows(self) -> list[Row]:
        """A row of plain values for each method, with None for what is unknown. docs/reports.md lists them."""
        return [self._row(method) for method in self.methods]

    def _row(self, method: Method) -> Row:
        chosen, done = method.chosen, method.chosen.finished
        scores = list(chosen.scores(self.metric.name).values())
        arrivals = [row for run in done if (row := self._at_target(run.evaluations))]
        up = sum(run.totals["bytes_up"] for run in done)
        others = [run for run in method.runs if not run.finished]
        return {
            "method": method.label,
            **{key: chosen.values.get(key) for key in self.tuned_keys},
            "chosen_on": method.chosen_on,
            "at_grid_edge": bool(method.edges()),
            "seeds": len(chosen.runs),
            "seeds_finished": len(done),
            "seeds_diverged": sum(run.status == "diverged" for run in chosen.runs),
            "metric": self.metric.name,
            "mean": _mean(scores),
            "std": statistics.stdev(scores) if len(scores) > 1 else None,
            "min": min(scores, default=None),
            "max": max(scores, default=None),
            "rounds": _mean(run.totals["round"] for run in done),
            **{name: _mean(run.totals[name] for run in done) for name in COSTS[:3]},
            "compression_ratio": sum(run.totals["dense_bytes"] for run in done) / up if up else None,
            "target": self.target,
            "seeds_at_target": len(arrivals),
            "rounds_to_target": _mean(row["round"] for row in arrivals),
            **{f"{name}_to_target": _mean(row[name] for row in arrivals) for name in COSTS[:3]},
            "runs": len(method.runs),
            "runs_diverged": sum(run.status == "diverged" for run in others),
            "runs_unfinished": sum(run.status != "diverged" for run in others),
        }

    def _at_target(self, tested: Columns) -> dict[str, float] | None:
        """Return the round and the costs of the first evaluation that meets the target."""
        row = None if self.target is None else first_at_target(self.metric, self.target, tested)
        return None if row is None else {name: tested[name][row].item() for name in ("round", *COSTS)}


def compare(
    runs: list[Run],
    metric: str | None = None,
    best: str | None = None,
    target: str | None = None,
    tune: Sequence[str] = (),
    traffic: str = "up",
    timing: TimingOptions = AS_LOGGED,
) -> Comparison:
    """Group the runs into methods and compare them. The arguments are the options of `gradwire report`."""
    listed, columns = (
        combined(run.metrics for run in runs),
        {name for run in runs for name in run.evaluations},
    )
    measure = choose(listed, columns - {"round", "examples", "validation_examples", *COSTS}, metric, best)
    found, repeats = methods(runs, measure, tuned_keys(runs, tune))
    goal = _default_target(found, measure) if target is None else parse_target(measure, target)
    return Comparison(runs, found, repeats, listed, measure, goal, traffic, timing)


def _default_target(found: Sequence[Method], metric: Metric) -> float | None:
    """Return 95% of the best accuracy or, for another metric, the worst value that a chosen run ends at."""
    scores = [own for method in found if (own := list(method.chosen.scores(metric.name).values()))]
    if not scores:
        return None
    if metric.percent and metric.rises:
        return math.floor(round(100 * _TARGET_SHARE * max(map(statistics.fmean, scores)), 6)) / 100
    return min(map(min, scores)) if metric.rises else max(map(max, scores))


def _mean(values: Iterable[float]) -> float | None:
    known = list(values)
    return statistics.mean(known) if known else None  # whole numbers stay whole
