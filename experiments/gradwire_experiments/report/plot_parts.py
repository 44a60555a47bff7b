"""The parts that a report's figures share: lines in bands, legends, axes and ticks."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from gradwire.task.metrics import Metric
from gradwire_experiments.report import curves
from gradwire_experiments.report.methods import Method
from gradwire_experiments.results import figures

StyledMethod = tuple[Method, dict[str, Any]]  # with the arguments of `plot` for its line


def line_in_band(axes: Axes, x: Any, mean: Any, low: Any, high: Any, style: dict[str, Any]) -> None:
    """Draw the mean over the seeds, and shade their range."""
    axes.plot(x, mean, **style)
    axes.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)


def scale(metric: Metric) -> int:
    """Return the factor from a metric's logged values to those that are drawn."""
    return 100 if metric.percent else 1


def label_y(axes: Axes, title: str, metric: Metric) -> None:
    """Label a metric's axis, with its unit if it is a percentage."""
    axes.set_ylabel(figures.literal(title + " (%)" * metric.percent))


def legend(figure: Figure, shown: Sequence[StyledMethod]) -> None:
    """Add a legend that shows each method in its style."""
    longest = 80 if figure.get_figwidth() > figures.COLUMN_INCHES else 44
    texts = [wrapped(curves.legend_text(method), longest) for method, _ in shown]
    figures.legend(figure, [Line2D([], [], **style) for _, style in shown], texts)


def wrapped(text: str, longest: int) -> str:
    """Wrap text onto at most three lines, so that it does not run off the figure."""
    return textwrap.fill(text, longest, max_lines=3, placeholder=" …")


def x_axis(axes: Axes, ends: Sequence[float], key: str) -> None:
    """Scale and tick the x axis. It is logarithmic if the shortest curve would be squeezed to the left."""
    formatter = EngFormatter("B") if key == "bytes" else FuncFormatter(lambda x, _: f"{x:,.10g}")
    if max(ends) > 8 * min(ends) > 0:
        axes.set_xscale("log")
        log_ticks(axes.xaxis, most=4, formatter=formatter)
    else:
        axes.set_xlim(left=0)
        locator = MaxNLocator(5 if key == "round" else 4, integer=key != "seconds", steps=[1, 2, 5, 10])
        axes.xaxis.set(major_locator=locator, major_formatter=formatter)


def y_axis(axes: Axes, sound: Sequence[curves.Curve], metric: Metric) -> None:
    """Fit the y axis to the `sound` curves, since one that diverged would flatten the others."""
    means = np.concatenate([curve.mean for curve in sound])
    low, high = np.nanmin(means), np.nanmax(means)
    if metric.percent:
        axes.set_ylim(max(axes.get_ylim()[0], -1), min(axes.get_ylim()[1], 101))
    elif high > 5 * low > 0:
        axes.set(yscale="log", ylim=(low / (margin := (high / low) ** 0.07), high * margin))
        log_ticks(axes.yaxis, most=8)
    elif high > low:
        axes.set_ylim(low - 0.1 * (high - low), high + 0.1 * (high - low))


def log_ticks(axis: Axis, most: int, formatter: Any = "{x:g}") -> None:
    """Put as many round values on a logarithmic axis as fit, and at most `most`."""
    low, high = axis.get_view_interval()
    for steps in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        candidates = LogLocator(subs=steps, numticks=999).tick_values(low, high)
        ticks = [tick for tick in candidates if low <= tick <= high]
        if len(ticks) <= most:
            break
    axis.set_ticks(
        ticks[:: -(-len(ticks) // most)] if len(ticks) > 1 else list(np.geomspace(low, high, 4)[1:3])
    )
    axis.set(major_formatter=formatter, minor_formatter=NullFormatter())
