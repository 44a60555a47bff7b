"""Exporting runs as CSV and as TensorBoard events."""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gradwire.errors import GradwireError
from gradwire.storage import files
from gradwire.storage.table import row_count
from gradwire_experiments.report import escaping
from gradwire_experiments.report.runs import running_totals
from gradwire_experiments.results.finding import find

EVENTS = "events.out.tfevents.0.gradwire"  # always the same, so that exporting again replaces it
_BOOKKEEPING = ("round", "in_step", "layerwise")


def as_csv(folders: Sequence[Path], table: str) -> str:
    """Return the table of `load_runs` as CSV, with no text that a spreadsheet would take for a formula."""
    from gradwire_experiments.report.frames import load_runs

    frame = load_runs(*folders, table=table)
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        safe = {
            value: escaping.spreadsheet(value) for value in frame[name].unique() if isinstance(value, str)
        }
        if changed := {value: text for value, text in safe.items() if text != value}:
            frame[name] = frame[name].replace(changed)
    frame.columns = [str(escaping.spreadsheet(name)) for name in frame.columns]
    return frame.to_csv(index=False, lineterminator="\r\n")  # with which a lone "\r" in a cell is quoted too


def to_tensorboard(folders: Sequence[Path], out: Path) -> list[Path]:
    """Write an event file for each run. The step is the round, and the wall time is the modelled time."""
    try:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter
    except ImportError:
        raise GradwireError("this needs TensorBoard: pip install 'gradwire[tensorboard]'") from None

    written = []
    for found in find(folders, ("train", "eval")):
        if not found.log or not row_count(train := found.log.tables["train"]):
            continue
        stream = io.BytesIO()
        writer = RecordWriter(stream)
        writer.write(Event(file_version="brain.Event:2").SerializeToString())
        for name in ("train", "eval"):
            columns = found.log.tables[name]
            rounds = columns.get("round", train["round"][:0])
            totals = running_totals(train, rounds)
            series = {_tag(name, key): column for key, column in columns.items() if key not in _BOOKKEEPING}
            if name == "train":
                series |= {f"total/{key}": column for key, column in totals.items()}
            numbers: dict[str, Any] = {tag: c.tolist() for tag, c in series.items() if c.dtype != object}
            for row, round in enumerate(rounds.tolist()):
                event = Event(step=round, wall_time=float(totals["modelled_seconds"][row]))
                for tag, values in numbers.items():
                    if not math.isnan(values[row]):
                        event.summary.value.add(tag=tag, simple_value=values[row])
                writer.write(event.SerializeToString())
        with files.creating(path := out / found.name / EVENTS):
            files.replace(path, stream.getvalue())
        written.append(path)
    return written


def _tag(table: str, column: str) -> str:
    if table == "train":
        return f"train/{column}"
    return column.replace("_", "/", 1) if column.startswith("validation_") else f"test/{column}"
