"""Showing a run as it goes: a bar on a terminal, and plain lines anywhere else."""

import math
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rich import progress
from rich.console import Console

from gradwire.config.units import Seconds
from gradwire_experiments.results.summary import describe, scores

if TYPE_CHECKING:
    from gradwire.simulation import Simulation
    from gradwire.storage.table import Rows
    from gradwire_experiments.config.run_config import Config

_LINE_SECONDS = 10.0
_SMOOTHED_ROUNDS = 20


class Progress:
    """The base of progress displays, which shows nothing. Subclasses get each round's and evaluation's rows."""

    def warn(self, text: str) -> None:
        """Show a warning. The run goes on."""

    @contextmanager
    def showing(self, config: "Config", sim: "Simulation", out: Path) -> Iterator[None]:
        """Keep the display open for the block in which training runs."""
        yield

    def update(self, rows: "Rows") -> None:
        """Show the rows of a new round or evaluation."""

    def stop_signal(self) -> int:
        """Return a signal that another process received and that should stop this run too, or 0."""
        return 0


class Warnings(Progress):
    """Shows warnings alone."""

    def warn(self, text: str) -> None:
        print(f"gradwire: warning: {text}", file=sys.stderr, flush=True)


class Display(Warnings):
    """Shows the loss, the accuracy, the speed and the time left, on standard error."""

    @contextmanager
    def showing(self, config: "Config", sim: "Simulation", out: Path) -> Iterator[None]:
        # The first round pays for imports and compiling, so the speed is that of the rounds after it.
        self._sim, self._first_round, self._start = sim, sim.round + 1, 0.0
        self._recent: deque[dict[str, float]] = deque(maxlen=_SMOOTHED_ROUNDS)
        self._tested, self._shown_at, self._examples = "", -math.inf, 0
        self._unit = "images" if len(sim.dispatcher.data.input_shape) == 3 else "examples"
        transport = sim.stepper.world
        processes = f"{transport.size} processes ({transport.name})" if transport.size > 1 else "1 process"
        processes = f"{sim.stepper.stages} stages and {processes}" if sim.stepper.stages > 1 else processes
        resumed = f", resumed after round {sim.round:,}" if sim.round else ""
        print(f"{describe(config.table())}, on {processes}, into {out}{resumed}", file=sys.stderr, flush=True)
        self._bar = progress.Progress(
            progress.MofNCompleteColumn(),
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task("", total=sim.rounds, completed=sim.round)
        if self._bar.disable:
            yield
            return
        with self._bar:
            yield

    def update(self, rows: "Rows") -> None:
        sim, task = self._sim, self._sim.dispatcher.task
        now = time.monotonic() - sim.timer.seconds.get("features", 0.0)
        if "eval" in rows:
            tested = {name: values[0] for name, values in rows["eval"].items()}
            self._tested = f"  test {scores(tested, brief=True, metrics=task.metrics)}"
            return
        row = {name: values[0] for name, values in rows["train"].items()}
        self._examples += row["examples"]
        if sim.round == self._first_round:
            self._start, self._examples = now, 0
        if task.loss_name in row:
            self._recent.append(row)
        if now - self._shown_at < (_LINE_SECONDS if self._bar.disable else 0.1) and not sim.finished:
            return
        self._shown_at = now
        names = [metric.name for metric in task.metrics if self._recent and metric.name in self._recent[0]]
        means = {name: sum(each[name] for each in self._recent) / len(self._recent) for name in names}
        text = f"{scores(means, metrics=task.metrics)}{self._tested}"
        if (seconds := now - self._start) > 0:
            left = Seconds.of(round(seconds / (sim.round - self._first_round) * (sim.rounds - sim.round)))
            text += f"  {self._examples / seconds:,.0f} {self._unit}/s  {left.brief()} left"
        if self._bar.disable:
            print(f"round {sim.round:,}/{sim.rounds:,}  {text}", file=sys.stderr, flush=True)
        else:
            self._bar.update(self._task, completed=sim.round, description=text, refresh=True)
