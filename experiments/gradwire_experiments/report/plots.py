"""The comparison's figures."""

import statistics
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from gradwire.errors import GradwireError
from gradwire.storage.log import read_log
from gradwire_experiments import figures, labels
from gradwire_experiments.report import curves, furniture, generation_plots
from gradwire_experiments.report.comparison import Comparison
from gradwire_experiments.report.furniture import COLUMN_INCHES
from gradwire_experiments.report.methods import LEARNING_RATES, Method, Metric
from gradwire_experiments.report.pictures import Canvas, Picture
from gradwire_experiments.report.results import LOSSES, Run
from gradwire_experiments.report.tables import BYTES_TITLES
from gradwire_experiments.timing.analysis import Study
from gradwire_experiments.timing.logged import LoggedRun
from gradwire_experiments.timing.plots import COLOURS
from gradwire_experiments.timing.retiming import PARTS
from gradwire_experiments.timing.tables import time_unit

NAMES = (
    "accuracy",
    "metric",
    "loss",
    "training_loss",
    "frontier",
    "learning_rate",
    "time",
    "labels",
    "generations",
    "magnitudes",
)
_MARKERS = 4  # on a line
_TIMED_SEEDS, _MOST_PARTITIONS, _MOST_CLIENTS = 3, 3, 100


class Plots:
    """A method has the same colour, dashes and marker in each figure."""

    def __init__(self, comparison: Comparison, folder: Path) -> None:
        self._comparison, self._canvas = comparison, Canvas(folder)
        self._methods = curves.leading(comparison)
        self._styles = figures.line_styles([labels.family(method.config) for method in self._methods])

    def draw(self) -> list[Picture]:
        """Write the figures that there is something to show in, and remove the others of an earlier report."""
        metric, runs, canvas = self._comparison.metric, self._comparison.runs, self._canvas
        band = "The line is the mean over the seeds, and the band their range."
        points = f"{band} A point is the mean since the one before."
        loss = next((name for name in LOSSES if any(name in run.tested for run in runs)), LOSSES[0])
        scored = partial(
            self._curves, "accuracy" if metric.percent else "metric", "tested", metric, metric.title, band
        )
        pictures = canvas.draw(
            [
                partial(generation_plots.scores, canvas, list(zip(self._methods, self._styles, strict=True))),
                partial(generation_plots.magnitudes, canvas, self._methods),
                *[scored] * (metric.name != loss),
                partial(self._curves, "loss", "tested", Metric(loss, False), "Test loss", band),
                partial(
                    self._curves, "training_loss", "trained", Metric("loss", False), "Training loss", points
                ),
                *(self._frontier, self._learning_rates, self._time, self._labels),
            ]
        )
        for name in set(NAMES) - {picture.name for picture in pictures}:
            for suffix in ("pdf", "png"):
                with suppress(OSError):
                    (canvas.folder / f"{name}.{suffix}").unlink()
        return pictures

    def _curves(
        self, name: str, table: Literal["tested", "trained"], metric: Metric, title: str, note: str
    ) -> None:
        comparison = self._comparison
        shown = [
            (method, style, found)
            for method, style in zip(self._methods, self._styles, strict=True)
            if (found := curves.curve(comparison, method, table, metric.name))
        ]
        if not shown:
            return
        scale = 100 if metric.percent else 1
        unit, seconds = time_unit(4 * max(curve.x["seconds"][-1] for *_, curve in shown))
        axes_of = {"round": ("Rounds", 1.0), "bytes": (BYTES_TITLES[comparison.traffic], 1.0)}
        axes_of["seconds"] = (f"Modelled time ({unit})", seconds)
        caption = f"{title} against rounds, bytes and modelled time. {note}"
        with self._canvas.figure(name, caption, figures.TEXT_INCHES, 2.15) as figure:
            panels = figure.subplots(1, 3, sharey=True)
            for axes, (key, (x_title, divisor)) in zip(panels, axes_of.items(), strict=True):
                for n, (_, style, curve) in enumerate(shown):
                    x, step = curve.x[key] / divisor, -(-len(curve.mean) // _MARKERS)
                    every = ((len(x) - 1 - n) % step, step)  # staggered, so that they do not hide each other
                    axes.plot(x, scale * curve.mean, markevery=every, **style | {"linewidth": 1.1})
                    band = scale * curve.low, scale * curve.high
                    axes.fill_between(x, *band, color=style["color"], alpha=0.15, linewidth=0)
                if metric == comparison.metric and table == "tested" and comparison.target is not None:
                    axes.axhline(
                        scale * comparison.target, color="grey", linewidth=0.7, linestyle=":", zorder=1
                    )
                axes.set_xlabel(x_title)
                furniture.x_axis(axes, [curve.x[key][-1] / divisor for *_, curve in shown], key)
            panels[0].set_ylabel(figures.literal(title + " (%)" * metric.percent))
            sound = [curve for method, _, curve in shown if method.chosen.finished] or [c for *_, c in shown]
            furniture.y_axis(panels[0], sound, metric)
            # A method that diverged before it had a line is still named.
            furniture.legend(figure, list(zip(self._methods, self._styles, strict=True)))

    def _frontier(self) -> None:
        comparison, metric = self._comparison, self._comparison.metric
        scored = [
            (method, row)
            for method, row in zip(comparison.methods, comparison.rows, strict=True)
            if row["mean"] is not None and comparison.sent(row) > 0
        ]
        if not scored:
            return
        scale, styles = (
            100 if metric.percent else 1,
            {id(m): s for m, s in zip(self._methods, self._styles, strict=True)},
        )
        points = [(comparison.sent(row), scale * row["mean"]) for _, row in scored]
        caption = (
            f"{metric.title} at the end against the whole run's traffic, with the standard deviation over the "
            "seeds. No method is better in both than those on the grey line."
        )
        with self._canvas.figure("frontier", caption, COLUMN_INCHES, 2.2) as figure:
            axes = figure.subplots()
            best = [points[n] for n in curves.frontier(points, metric.rises)]
            best.append((max(x for x, _ in points), best[-1][1]))
            axes.step(*zip(*best, strict=True), where="post", color="#AAAAAA", linewidth=0.9, zorder=1)
            rest = [
                point for point, (method, _) in zip(points, scored, strict=True) if id(method) not in styles
            ]
            if rest:
                axes.plot(*zip(*rest, strict=True), ".", color="#AAAAAA", markersize=3)
            named: list[tuple[Method, dict[str, Any]]] = []
            for (method, row), point in zip(scored, points, strict=True):
                if style := styles.get(id(method)):
                    named.append((method, style | {"linestyle": "none", "markersize": 5}))
                    spread = row["std"] and scale * row["std"]
                    axes.errorbar(*point, yerr=spread or None, elinewidth=0.9, capsize=2, **named[-1][1])
            axes.set(xlabel=f"{BYTES_TITLES[comparison.traffic]}, whole run")
            axes.set_ylabel(figures.literal(metric.title + " (%)" * metric.percent))
            axes.margins(x=0.08, y=0.08)
            furniture.x_axis(axes, [x for x, _ in points], "bytes")
            furniture.legend(figure, named)

    def _learning_rates(self) -> None:
        metric, key = self._comparison.metric, LEARNING_RATES[0]
        shown = [
            (method, style)
            for method, style in zip(self._methods, self._styles, strict=True)
            if method.judged_by and len(method.grid(key)) > 1
        ]
        if not shown:
            return
        titles = {Metric(str(method.judged_by), True).title for method, _ in shown}
        title = titles.pop() if len(titles) == 1 else f"Validation or {metric.title.lower()}"
        caption = (
            f"{title} at each learning rate, over the finished seeds. A ring marks the chosen rate, "
            "and a cross at the foot a rate at which a seed diverged."
        )
        scale = 100 if metric.percent else 1
        with self._canvas.figure("learning_rate", caption, COLUMN_INCHES, 2.2) as figure:
            axes, crosses = figure.subplots(), dict[float, int]()
            for method, style in shown:
                line = [
                    each
                    for each in method.candidates
                    if each.values | {key: 0} == method.chosen.values | {key: 0}
                ]
                scores = [each.scores(str(method.judged_by)).values() for each in line]
                means = [scale * statistics.fmean(own) if own else np.nan for own in scores]
                axes.plot([each.values[key] for each in line], means, **style)
                for each, mean in zip(line, means, strict=True):
                    rate = each.values[key]
                    if each is method.chosen:
                        axes.plot(
                            rate, mean, "o", color=style["color"], fillstyle="none", markersize=8, mew=0.7
                        )
                    if each.share("diverged"):
                        crosses[rate] = crosses.get(rate, 0) + 1
                        place = axes.get_xaxis_transform()
                        axes.plot(rate, 0.04 * crosses[rate], "x", color=style["color"], transform=place)
            axes.set(
                xlabel="Learning rate", xscale="log", ylabel=figures.literal(title + " (%)" * metric.percent)
            )
            rates = sorted({rate for method, _ in shown for rate in method.grid(key)})
            axes.set_xlim(rates[0] / (margin := (rates[-1] / rates[0]) ** 0.06), rates[-1] * margin)
            axes.margins(y=0.08)
            if len(rates) <= 7 and np.diff(np.log(rates)).min() > np.log(rates[-1] / rates[0]) / 8:
                axes.set_xticks(rates, [f"{rate:.3g}" for rate in rates])
                axes.xaxis.set_minor_locator(NullLocator())
            else:
                furniture.log_ticks(axes.xaxis, FuncFormatter(lambda x, _: f"{x:g}"), most=6)
            furniture.legend(figure, shown)

    def _time(self) -> None:
        shown = [
            (method, split)
            for method in self._methods
            if (split := time_split(curves.drawn_runs(method), self._comparison.warmup))
        ]
        if not shown or not (longest := max(sum(split.values()) for _, split in shown)):
            return
        unit, scale = time_unit(longest)
        caption = "Where the modelled time of the mean round goes."
        with self._canvas.figure("time", caption, figures.TEXT_INCHES, 0.6 + 0.24 * len(shown)) as figure:
            axes, rows, left = figure.subplots(), range(len(shown)), np.zeros(len(shown))
            for part in PARTS:
                widths = np.array([split[part] / scale for _, split in shown])
                bars, left = axes.barh(rows, widths, 0.7, left, color=COLOURS[part]), left + widths
            axes.bar_label(bars, [f"{x:,.0f}" if x >= 100 else f"{x:.3g}" for x in left], padding=3)
            axes.set_yticks(
                rows, [figures.literal(furniture.fitted(curves.legend(method), 50)) for method, _ in shown]
            )
            axes.set(xlabel=f"Modelled time of the mean round ({unit})", xlim=(0, 1.08 * left.max()))
            axes.invert_yaxis()
            axes.grid(False, axis="y")
            handles = [Patch(color=COLOURS[part], label=part) for part in PARTS]
            figure.set_figheight(figure.get_figheight() + 0.2)
            figure.legend(
                handles=handles, loc="outside upper center", ncols=8, handlelength=1, columnspacing=1.2
            )

    def _labels(self) -> None:
        partitions: dict[str, Run] = {}
        for run in (run for method in self._methods for run in method.chosen.runs if run.totals):
            keys = {"data": run.config["data"]["name"], **run.config["data"]["partition"]}
            words = [str(keys.pop(key)).rpartition(":")[2] for key in ("data", "name")]
            words += [f"{key}={value}" for key, value in keys.items() if value is not False]
            partitions.setdefault(f"{', '.join(words)}, workers={run.config['workers']}", run)
        counts = {title: label_counts(run) for title, run in list(partitions.items())[:_MOST_PARTITIONS]}
        if not (counts := {title: table for title, table in counts.items() if table.size}):
            return
        seeds = "; ".join(dict.fromkeys(str(partitions[title].config["seed"]) for title in counts))
        caption = f"The training examples of each class that each worker holds, at seed {seeds}."
        caption += f" The first {_MOST_CLIENTS} workers." * any(
            len(t) == _MOST_CLIENTS for t in counts.values()
        )
        wide = max(map(len, counts.values())) > 24
        width = figures.TEXT_INCHES if wide else COLUMN_INCHES
        with self._canvas.figure("labels", caption, width, 2.0 * len(counts)) as figure:
            for axes, (title, table) in zip(
                figure.subplots(len(counts), squeeze=False)[:, 0], counts.items(), strict=True
            ):
                image = axes.imshow(
                    table.T,
                    cmap="Blues",
                    norm=PowerNorm(0.5, 0),
                    aspect="auto",
                    origin="lower",
                    interpolation="none",
                )
                title = furniture.fitted(labels.printable(title), 100 if wide else 46)
                axes.set(xlabel="Worker", ylabel="Class", title=figures.literal(title))
                axes.grid(False)
                axes.spines[:].set_visible(True)
                for axis in (axes.xaxis, axes.yaxis):
                    axis.set_major_locator(MaxNLocator(10, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
                figure.colorbar(image, label="Examples", ticks=MaxNLocator(5, integer=True), pad=0.02)


def time_split(runs: Sequence[Run], warmup: int) -> dict[str, float] | None:
    """The seconds of the mean round in each of the `PARTS`, over the first few of these runs."""
    splits = []
    for run in runs[:_TIMED_SEEDS]:
        with suppress(GradwireError):  # it has no round yet, or its workers' file has gone
            logged = LoggedRun(read_log(run.folder, ("train", "collectives", "messages")))
            splits.append(Study(logged, logged.setup, "", min(warmup, len(logged.numbers) - 1)).columns)
    return (
        {part: float(np.mean([each[part].mean() for each in splits])) for part in PARTS} if splits else None
    )


def label_counts(run: Run) -> Any:
    """The examples that the first workers hold, as a table of workers by classes."""
    held = read_log(run.folder, ("labels",)).tables.get("labels", {})
    if not len(held.get("worker", ())):
        return np.zeros((0, 0))
    table = np.zeros((held["worker"].max() + 1, held["label"].max() + 1))
    table[held["worker"], held["label"]] = held["examples"]
    return table[:_MOST_CLIENTS]
