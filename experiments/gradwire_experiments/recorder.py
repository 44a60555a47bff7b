"""What rank 0 writes in a run's folder, apart from the checkpoints."""

import io
import json
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
import torch

from gradwire.errors import ConfigError
from gradwire.simulation import Simulation
from gradwire.storage import files
from gradwire.storage.lock import locked
from gradwire.storage.log_writer import LogWriter
from gradwire_experiments import environment, folder, job, sentinel
from gradwire_experiments.config import Config
from gradwire_experiments.labels import flatten

TimerRow = tuple[str, int, int, float]  # label, rank, calls, seconds
_MOST_LABEL_ROWS = 1000  # workers in the `labels` table


class Recorder:
    """Holds the folder's lock until `stack` closes. Nothing that the folder holds changes before `begin`."""

    def __init__(
        self, out: Path, config: Config, sim: Simulation, stack: ExitStack, warn: Callable[[str], None]
    ) -> None:
        self._out, self._config, self._sim, self._stack, self._warn = out, config, sim, stack, warn
        stack.enter_context(locked(out))
        self.earlier = folder.earlier_run(out, config)
        self._environment = environment.describe(sim, config.table())
        self._past_timers: list[TimerRow] = []
        self.log: LogWriter | None = None
        staged = job.as_pipeline(sim)
        self._split = staged.split.table if staged else []
        if self.earlier:
            self._check_split(json.loads(self.earlier.attributes.get("pipeline", "[]")))
            environment.check_data(self.earlier, self._environment["data"])
            for change in environment.changes(self.earlier.environment, self._environment):
                warn(change)
            folder.check_length(out, config, self.earlier.attributes.get("model_round", 0), sim.rounds)
            horizon, keys = self.earlier.attributes["horizon"], flatten(config.table())
            if horizon != (sim.horizon if config.evolution else sim.rounds) and any(
                k.endswith("schedule.name") and v != "constant" for k, v in keys
            ):
                warn(
                    f"the schedule keeps its first length of {horizon:,} rounds, and then stays at its last "
                    f"value. For one of {sim.rounds:,} rounds, choose another --out."
                )

    def begin(self, notes: Mapping[str, Any] | None, attempt: str) -> None:
        """Start the log, or cut it back to the checkpoint whose `notes` these are."""
        sim, table = self._sim, self._config.table()
        try:
            text = tomli_w.dumps(table)
        except TypeError as error:
            raise ConfigError(f"the config holds a value that a file cannot: {error}") from None
        self.log = LogWriter(self._out, self._warn)
        self._stack.callback(self.log.close)
        self._past_timers = [tuple(row) for row in notes["timers"]] if notes else []
        self.log.begin(
            notes["lengths"] if notes else {},
            status="running",
            message="",
            config=json.dumps(table),
            environment=json.dumps(self._environment),
            model=json.dumps(sim.profile.table()),
            rounds=sim.rounds,
            horizon=sim.horizon,
            attempt=attempt,
            **({"pipeline": json.dumps(self._split)} if self._split else {}),
        )
        if not notes:
            self.log.append({"labels": _label_counts(sim)})
        self.log.publish()
        files.replace(self._out / "config.toml", text.encode())
        with files.writing(self._out / sentinel.FAILURE):
            (self._out / sentinel.FAILURE).unlink(missing_ok=True)

    def timers(self, rows: list[TimerRow]) -> list[TimerRow]:
        """Log the timers, with those of the earlier parts of the run added in."""
        assert self.log
        totals: dict[tuple[str, int], tuple[int, float]] = {}
        for label, rank, calls, seconds in [*self._past_timers, *rows]:
            before = totals.get((label, rank), (0, 0.0))
            totals[label, rank] = (before[0] + calls, before[1] + seconds)
        rows = [(*key, *total) for key, total in sorted(totals.items())]
        columns = {
            name: [row[n] for row in rows]
            for name, n in (("rank", 1), ("label", 0), ("calls", 2), ("seconds", 3))
        }
        self.log.append({"timers": columns}, replace=True)
        return rows

    def save(self, name: str, value: Any) -> None:
        """Write a file that `torch.load` reads. Equal values give equal bytes."""
        stream = io.BytesIO()
        torch.save(value, stream)
        files.replace(self._out / name, stream.getvalue())

    def end(self, status: str, message: str = "", **attributes: Any) -> None:
        """Log how the run ended."""
        if self.log:
            self.log.set(status=status, message=message, **attributes)
            self.log.publish()

    def _check_split(self, earlier: list[dict[str, Any]]) -> None:
        """A checkpoint is a file for each stage."""
        old, new = ([stage["first"] for stage in split[1:]] for split in (earlier, self._split))
        if old != new:
            raise ConfigError(
                f"the run in {self._out} was cut at {json.dumps(old)}, and would now be at {json.dumps(new)}. "
                "Restore its plan, or choose another --out.",
                "pipeline",
            )


def _label_counts(sim: Simulation) -> dict[str, list[int]]:
    """How many examples of each class the first workers hold."""
    data, table = sim.dispatcher.data, dict[str, list[int]](worker=[], label=[], examples=[])
    if data.classes and data.train.labels.ndim == 1:
        for worker in range(min(sim.settings.workers, _MOST_LABEL_ROWS)):
            counts = np.bincount(data.train.labels[sim.shards[worker]])
            labels = np.flatnonzero(counts)
            table["worker"] += [worker] * len(labels)
            table["label"] += labels.tolist()
            table["examples"] += counts[labels].tolist()
    return table
