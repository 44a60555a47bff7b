"""The generations of the runs that had an `[evolution]`: a row for each method and generation."""

import statistics
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby, product
from operator import itemgetter

import numpy as np

from gradwire.storage.table import Columns, row_count
from gradwire.task.metrics import Metric
from gradwire_experiments.report import curves
from gradwire_experiments.report.comparison import Comparison, Row
from gradwire_experiments.report.methods import Method
from gradwire_experiments.report.tables import NOTHING, TextTable, mean_and_deviation
from gradwire_experiments.results.labels import printable
from gradwire_experiments.results.metric import loss_among

NETWORKS = {"Dense": "", "Slim": "slim_"}  # and what their columns begin with
_SIZES = {"parameters": "Parameters", "flops": "FLOPs"}


def logged(method: Method) -> list[Columns]:
    """Return the table `generations` of each of the method's drawn runs."""
    return [run.generations for run in curves.drawn_runs(method) if row_count(run.generations)]


def rows(comparison: Comparison) -> list[Row]:
    """Return each column's mean over the seeds, and a metric's deviation. What a method lacks is None."""
    found = [row for method in comparison.methods for row in _rows(method)]
    names = dict.fromkeys(name for row in found for name in row)
    return [{name: row.get(name) for name in names} for row in found]


def shown_metrics(metrics: Sequence[Metric], columns: Collection[str]) -> list[Metric]:
    """Return the metrics that have a column. The loss is left out unless it is the only one."""
    logged = [metric for metric in metrics if metric.name in columns]
    return [metric for metric in logged if metric != loss_among(metrics, columns)] or logged


def text_table(comparison: Comparison) -> TextTable | None:
    """Lay the generations out as a table for people, if any run has them."""
    if not (table := rows(comparison)):
        return None
    metrics = {metric.name: metric for metric in shown_metrics(comparison.metrics, table[0])}
    titles = {name: printable(m.title[:1].upper() + m.title[1:]) for name, m in metrics.items()}
    titles |= {name: title for name, title in _SIZES.items() if name in table[0]}
    cells = [
        [
            row["method"],
            network.lower(),
            str(row["generation"]),
            *(_cell(row, prefix + name, metrics.get(name)) for name in titles),
        ]
        for _, own in groupby(table, itemgetter("method"))
        for (network, prefix), row in product(NETWORKS.items(), own)
        if any(row.get(prefix + name) is not None for name in titles)
    ]
    header = ["Method", "Network", "Generation", *titles.values()]
    note = (
        "On the test set after each generation: the mean ± standard deviation over the finished seeds. "
        "FLOPs are those of one example's forward pass."
    )
    return TextTable(header, cells, len(header), "", [note])


def _rows(method: Method) -> Iterator[Row]:
    tables = logged(method)
    for n in range(min((len(own["generation"]) for own in tables), default=0)):
        row: Row = {"method": curves.legend_text(method), "seeds": len(tables)}
        for name, column in tables[0].items():
            values = [own[name][n].item() for own in tables if name in own and column.dtype != object]
            known = bool(values) and np.isfinite(values).all()
            row[name] = statistics.mean(values) if known else None
            if column.dtype.kind == "f":
                row[f"{name}_std"] = statistics.stdev(values) if known and len(values) > 1 else None
        yield row


def _cell(row: Row, column: str, metric: Metric | None) -> str:
    if (value := row.get(column)) is None:
        return NOTHING
    return mean_and_deviation(metric, value, row.get(f"{column}_std")) if metric else f"{value:,.0f}"
