"""The figures of runs in generations."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from gradwire.storage.log import read_log
from gradwire.storage.table import Columns, row_count
from gradwire.task.metrics import Metric
from gradwire_experiments.report import curves, generations, plot_parts
from gradwire_experiments.report.canvas import Canvas
from gradwire_experiments.report.methods import Method
from gradwire_experiments.report.runs import Run
from gradwire_experiments.results import figures, labels
from gradwire_experiments.results.metric import heading

_MOST_METHODS, _MOST_NAMED_LAYERS = 3, 45
_PARTS: dict[str, dict[str, Any]] = {  # of a layer's weights, with the style of each one's line
    "kept": {"color": figures.BLUE, "linestyle": "-", "marker": "o"},
    "redrawn": {"color": figures.VERMILION, "linestyle": "--", "marker": "x"},
}


def scores(canvas: Canvas, styled: Sequence[plot_parts.StyledMethod], metrics: Sequence[Metric]) -> None:
    """Draw each metric of the dense and of the slim network against the generation."""
    shown = [(method, style) for method, style in styled if generations.logged(method)]
    if not shown:
        return
    columns = dict.fromkeys(name for method, _ in shown for name in generations.logged(method)[0])
    panels = [
        (prefix + metric.name, f"{network} network", metric)
        for metric in generations.shown_metrics(metrics, columns)
        for network, prefix in generations.NETWORKS.items()
        if prefix + metric.name in columns
    ]
    if not panels:
        return
    caption = "On the test set after each generation. The line is the mean over the seeds, and the band their range."
    with canvas.figure("generations", caption, figures.TEXT_INCHES, 2.0) as figure:
        first: dict[Metric, Axes] = {}
        for n, (column, network, metric) in enumerate(panels, start=1):
            axes = figure.add_subplot(1, len(panels), n, sharey=first.get(metric))
            for method, style in shown:
                if seeds := [own[column] for own in generations.logged(method) if column in own]:
                    y = plot_parts.scale(metric) * np.array(
                        [values[: min(map(len, seeds))] for values in seeds]
                    )
                    plot_parts.line_in_band(
                        axes, np.arange(y.shape[1]) + 1, y.mean(0), y.min(0), y.max(0), style
                    )
            axes.set(xlabel="Generation", title=network)
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
            if first.setdefault(metric, axes) is axes:
                plot_parts.label_y(axes, heading(metric), metric)
        plot_parts.legend(figure, shown)


def magnitudes(canvas: Canvas, methods: Sequence[Method]) -> None:
    """Draw the mean magnitude of each layer's weights, with a panel for each of the first few methods."""
    evolved = [method for method in methods if generations.logged(method)][:_MOST_METHODS]
    tables = [(method, table) for method in evolved if (table := mean_magnitudes(curves.drawn_runs(method)))]
    if not tables:
        return
    caption = (
        "The mean magnitude of each layer's kept and redrawn weights at the end of each generation, over the "
        "seeds. Later generations are darker."
    )
    with canvas.figure("magnitudes", caption, figures.TEXT_INCHES, 2.6 * len(tables) + 0.2) as figure:
        for axes, (method, table) in zip(
            figure.subplots(len(tables), squeeze=False)[:, 0], tables, strict=True
        ):
            _layers(axes, table)
            axes.set_title(figures.literal(plot_parts.wrapped(curves.legend_text(method), 100)))
        handles = [Line2D([], [], label=part, **style) for part, style in _PARTS.items()]
        figure.legend(handles=handles, loc="outside upper center", ncols=2)


def mean_magnitudes(runs: Sequence[Run]) -> Columns:
    """Average the table `magnitudes` over these runs."""
    logs = [read_log(run.folder, ("magnitudes",)).tables.get("magnitudes", {}) for run in runs]
    if not (logs := [own for own in logs if row_count(own)]):
        return {}
    rows = min(len(own["layer"]) for own in logs)
    means = {part: np.mean([own[f"{part}_magnitude"][:rows] for own in logs], 0) for part in _PARTS}
    return {name: logs[0][name][:rows] for name in ("generation", "layer")} | means


def _layers(axes: Axes, table: Columns) -> None:
    last = table["generation"].max()
    names = table["layer"][table["generation"] == last]
    for generation in range(1, last + 1):
        for part, style in _PARTS.items():
            y = table[part][table["generation"] == generation]
            shade = 1 - 0.75 * (last - generation) / max(last - 1, 1)
            axes.plot(np.arange(len(y)) + 1, y, alpha=shade, linewidth=1, **style)
    if len(names) <= _MOST_NAMED_LAYERS:
        texts = [figures.literal(labels.printable(name)[-24:]) for name in names]
        axes.set_xticks(np.arange(len(names)) + 1, texts, rotation=90, fontsize=6.5)
    else:
        axes.set_xlabel("Layer")
    axes.set_ylabel("Mean |weight|")
    drawn = np.concatenate([table[part] for part in _PARTS])
    if np.nanmax(drawn) > 5 * np.nanmin(drawn) > 0:
        axes.set_yscale("log")
        plot_parts.log_ticks(axes.yaxis, most=8)
