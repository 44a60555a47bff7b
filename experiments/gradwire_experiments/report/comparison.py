"""The numbers of a report: a row for each method, and what the reader should know about them."""

import json
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gradwire import registry
from gradwire.errors import ConfigError, suggest
from gradwire.storage.table import Columns
from gradwire_experiments import labels
from gradwire_experiments.report.methods import LEARNING_RATES, Method, Metric, methods, tally
from gradwire_experiments.report.results import COSTS, LOSSES, Run

Row = dict[str, Any]

TRAFFIC = {"up": ("bytes_up",), "down": ("bytes_down",), "both": ("bytes_up", "bytes_down")}
_TARGET_SHARE = 0.95  # of the best method's accuracy
_OWN_TABLES = (
    "algorithm",
    "aggregator",
    "downlink",
    "evolution",
)  # what makes a method; the rest is the setting


@dataclass(frozen=True)
class Comparison:
    """`traffic` is a key of `TRAFFIC`: which bytes the table and the figures count."""

    runs: list[Run]
    methods: list[Method]
    repeats: list[Run]
    metric: Metric
    target: float | None
    traffic: str
    warmup: int  # the first rounds, which are timed as the mean of the others

    def sent(self, costs: Mapping[str, Any]) -> Any:
        """The bytes that count, of a run's totals or of its columns."""
        return sum(costs[name] for name in TRAFFIC[self.traffic])

    @cached_property
    def tuned(self) -> list[str]:
        """The tuned keys that are worth a column: the learning rate, and any other that varies."""
        values: dict[str, set[str]] = {}
        for candidate in (each for method in self.methods for each in method.candidates):
            for key, value in candidate.values.items():
                values.setdefault(key, set()).add(json.dumps(value))
        return [key for key, seen in values.items() if len(seen) > 1 or key == LEARNING_RATES[0]]

    @cached_property
    def rows(self) -> list[Row]:
        """As plain values, with None for what is unknown. docs/reports.md describes each."""
        return [self._row(method) for method in self.methods]

    def _row(self, method: Method) -> Row:
        chosen, done = method.chosen, method.chosen.finished
        scores = list(chosen.scores(self.metric.name).values())
        arrivals = [row for run in done if (row := self._arrival(run.tested))]
        up = sum(run.totals["bytes_up"] for run in done)
        others = [run for run in method.runs if not run.finished]
        judge = method.judged_by and ("validation" if method.judged_by.startswith("validation_") else "test")
        return {
            "method": method.label,
            **{key: chosen.values.get(key) for key in self.tuned},
            "chosen_on": judge,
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

    def _arrival(self, tested: Columns) -> dict[str, float] | None:
        """The first evaluation that meets the target."""
        if self.target is None or self.metric.name not in tested:
            return None
        gaps = (tested[self.metric.name] - self.target) * (1 if self.metric.rises else -1)
        met = np.flatnonzero(gaps >= -1e-9 * abs(self.target))  # 80 of 100 is 80%, however it was rounded
        return {name: tested[name][met[0]].item() for name in ("round", *COSTS)} if len(met) else None

    @cached_property
    def notes(self) -> list[str]:
        """How the rates were chosen, and every reason for caution."""
        return list(
            map(labels.printable, [*self._tuning_notes(), *self._run_notes(), *self._setting_notes()])
        )

    def _tuning_notes(self) -> Iterable[str]:
        tuned = [method for method in self.methods if method.judged_by]
        on_test = [method for method in tuned if not str(method.judged_by).startswith("validation_")]
        keys = [key for key in self.tuned if any(len(method.grid(key)) > 1 for method in tuned)]
        what = "learning rate" if set(keys) <= set(LEARNING_RATES) else f"value of {' and '.join(keys)}"
        if len(on_test) < len(tuned):
            yield f"Each method's {what} was chosen on validation data{', except as follows' * bool(on_test)}."
        if on_test:
            whose = "Each method's" if on_test == tuned else f"For {_some(m.label for m in on_test)}, the"
            yield (
                f"{whose} {what} was chosen on the test set, which flatters the result. "
                "Set data.validation to choose it on held-out data."
            )
        edges: dict[str, list[str]] = {}
        for method in tuned:
            for key, end in method.edges().items():
                where = f"{short(key)}, {shown(method.chosen.values[key])}, is the {end} that was tried"
                edges.setdefault(where, []).append(method.label)
        for where, names in edges.items():
            yield f"At the grid's edge: the best {where}, for {_some(names)}."

    def _run_notes(self) -> Iterable[str]:
        troubles: dict[str, list[str]] = {}
        for method in self.methods:
            for each in method.candidates:
                if count := sum(run.status == "diverged" for run in each.runs):
                    at = ", ".join(
                        f"{short(key)} {shown(each.values[key])}" for key in self.tuned if key in each.values
                    )
                    seeds = f" ({count} of {len(each.runs)} seeds)" * (len(each.runs) > 1)
                    troubles.setdefault(f" at {at}" * bool(at) + seeds, []).append(method.label)
        for where, names in troubles.items():
            yield f"Diverged{where}: {_some(names)}."
        unfinished = [
            run
            for method in self.methods
            for run in method.runs
            if run.status not in ("finished", "diverged")
        ]
        if unfinished:
            yield (
                f"Not finished, and in no mean: {tally(unfinished)}. "
                "The results, and the choice of rates, may still change."
            )
        if self.warmup:
            first = f"the first {self.warmup} rounds" if self.warmup > 1 else "the first round"
            yield f"Modelled time charges {first} at the mean of the others."
        if slow := [m.label for m in self.methods if any(run.slow_start for run in m.chosen.finished)]:
            yield (
                f"A slow first round, as from loading kernels, adds to the modelled time of {_some(slow)}. "
                "The option --warmup 1 charges it like the others."
            )
        if unreadable := [run.name for run in self.runs if not run.config]:
            yield f"Cannot be read: {_some(unreadable)}."
        if self.repeats:
            yield f"Left out, as repeats of another run's config and seed: {_some(r.name for r in self.repeats)}."

    def _setting_notes(self) -> Iterable[str]:
        """Labels tell runs of one method apart. This is for settings that differ only between methods."""
        settings: dict[str, set[str]] = {}
        for method in self.methods:
            shared = {key: value for key, value in method.config.items() if key not in _OWN_TABLES}
            settings.setdefault(labels.method(method.config), set()).add(json.dumps(shared, sort_keys=True))
        flat = [[dict(labels.flatten(json.loads(text))) for text in own] for own in settings.values()]
        keys = dict.fromkeys(key for own in flat for table in own for key in table)
        uneven = [
            key
            for key in keys
            if key not in ("dataset", "code", "horizon")
            and len({frozenset(json.dumps(table.get(key)) for table in own) for own in flat}) > 1
        ]
        if uneven:
            yield f"The methods were not run alike: they differ in {_some(uneven)}."
        elif len({run.environment["data"] for run in self.runs if run.environment}) > 1:
            yield "The runs did not all have the same data."


def compare(
    runs: list[Run],
    metric: str | None = None,
    best: str | None = None,
    target: str | None = None,
    tune: Sequence[str] = (),
    traffic: str = "up",
    warmup: int = 0,
) -> Comparison:
    """The arguments are the options of `gradwire report`."""
    measure = _metric(runs, metric, best)
    found, repeats = methods(runs, measure, _tuned_keys(runs, tune))
    goal = _default_target(found, measure) if target is None else _target(target, measure)
    return Comparison(runs, found, repeats, measure, goal, traffic, warmup)


def selected(runs: list[Run], conditions: Sequence[str]) -> list[Run]:
    """The runs that meet every `KEY=VALUE`. Of several values for one key, any will do."""
    wanted: dict[str, list[str]] = {}
    flat = [dict(labels.flatten(run.config)) for run in runs] if conditions else []
    for condition in conditions:
        key, equals, value = (part.strip() for part in condition.partition("="))
        if not (key and equals):
            raise ConfigError(f'expected KEY=VALUE, such as workers=16, not "{condition}".', "--where")
        wanted.setdefault(_known(key, flat, "--where"), []).append(value.strip("\"'"))
    if not wanted:
        return runs
    kept = [
        run
        for run, table in zip(runs, flat, strict=True)
        if all(any(_same(table.get(key), text) for text in texts) for key, texts in wanted.items())
    ]
    if not kept:
        there = (f"{key} is {_some({shown(t.get(key)): 0 for t in flat})}" for key in wanted)
        raise ConfigError(f"no run meets this. In these runs, {'; '.join(there)}.", "--where")
    return kept


def short(key: str) -> str:
    """A dotted key's last word."""
    return key.removesuffix(".name").rpartition(".")[2]


def shown(value: Any) -> str:
    """A setting's value, for people."""
    if isinstance(value, float):
        return f"{value:.12g}"
    return str(value).lower() if value is None or isinstance(value, bool) else labels.printable(str(value))


def _same(value: Any, text: str) -> bool:
    try:
        return bool(type(value) in (int, float) and value == float(text)) or shown(value) == text
    except ValueError:
        return False


def _known(key: str, tables: Sequence[Mapping[str, Any]], option: str) -> str:
    keys = {name for table in tables for name in table}
    if found := registry.match(key, keys) or registry.match(f"{key}.name", keys):
        return found
    ends = [name for name in keys if short(name) == key]
    raise ConfigError(f'no run has the key "{key}". {suggest(key, ends or keys)}', option)


def _tuned_keys(runs: Sequence[Run], tune: Sequence[str]) -> Sequence[str]:
    if not tune or [key.lower() for key in tune] == ["none"]:
        return () if tune else LEARNING_RATES
    flat = [dict(labels.flatten(run.config)) for run in runs]
    keys = list(dict.fromkeys(_known(key, flat, "--tune") for key in tune))
    if refused := [
        key for key in keys if key == "seed" or key in ("algorithm.name", "aggregator.name", "data.name")
    ]:
        raise ConfigError(f'"{refused[0]}" is not something that a method may be tuned by.', "--tune")
    return keys


def _metric(runs: Sequence[Run], name: str | None, best: str | None) -> Metric:
    known = {column for run in runs for column in run.tested} - {
        "round",
        "examples",
        "validation_examples",
        *COSTS,
    }
    if name is None:
        name = next((each for each in ("top1_accuracy", *LOSSES) if each in known), "top1_accuracy")
    elif name not in known:
        raise ConfigError(f'no run has an evaluation of "{name}". {suggest(name, known)}', "--metric")
    if best is None and ("loss" in name) == ("accuracy" in name and not name.endswith("_std")):
        raise ConfigError(f'is more "{name}" better, or less? Add --best max or --best min.', "--metric")
    return Metric(name, best == "max" if best else "loss" not in name)


def _target(text: str, metric: Metric) -> float:
    try:
        value = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        value = math.nan
    if not math.isfinite(value) or (metric.percent and not 0 <= value <= 1):
        example = "0.8 or 80%" if metric.percent else "0.5"
        raise ConfigError(f'expected a value of {metric.name}, such as {example}, not "{text}".', "--target")
    return value


def _default_target(found: Sequence[Method], metric: Metric) -> float | None:
    """A whole percentage near the best accuracy. For other metrics, the worst that a chosen run ends at."""
    scores = [own for method in found if (own := list(method.chosen.scores(metric.name).values()))]
    if not scores:
        return None
    if metric.percent and metric.rises:
        return math.floor(round(100 * _TARGET_SHARE * max(map(statistics.fmean, scores)), 6)) / 100
    return min(map(min, scores)) if metric.rises else max(map(max, scores))


def _mean(values: Iterable[float]) -> float | None:
    known = list(values)
    return statistics.mean(known) if known else None  # whole numbers stay whole


def _some(names: Iterable[str], most: int = 8) -> str:
    every = list(names)
    return "; ".join(every[:most]) + f"; and {len(every) - most:,} more" * (len(every) > most)
