"""One display for a whole sweep: bars on a terminal, and plain lines anywhere else."""

import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from gradwire.config.units import Seconds
from gradwire.errors import StorageError
from gradwire.storage.log import read_log
from gradwire_experiments.results.labels import printable
from gradwire_experiments.results.metric import metrics_of
from gradwire_experiments.results.summary import scores
from gradwire_experiments.sweep.board import Board, Note

_LINE_SECONDS, _FRAME_SECONDS = 30.0, 0.25
_MOST_BARS = 12


def tally(statuses: Iterable[str]) -> str:
    """Count the runs of each status, as in "10 finished, 2 diverged"."""
    return ", ".join(f"{count:,} {status}" for status, count in Counter(statuses).most_common())


class Display:
    """Shows the board's notes on standard error. If `quiet`, it shows only their warnings."""

    def __init__(self, board: Board, folders: Sequence[Path], quiet: bool) -> None:
        self._board, self._folders, self._quiet = board, folders, quiet
        self._live: Live | None = None
        self._told: set[int] = set()
        self._warned: Counter[int] = Counter()
        self._start = self._line_at = time.monotonic()
        self._frame_at = 0.0

    @contextmanager
    def showing(self, heading: str) -> Iterator[None]:
        """Print the heading, and keep the display open during the block."""
        if not self._quiet:
            self._say(heading)
            if sys.stderr.isatty():
                self._live = Live(
                    console=Console(stderr=True),
                    auto_refresh=False,
                    transient=True,
                    redirect_stdout=False,
                    redirect_stderr=False,
                )
                self._live.start()
        try:
            yield
        finally:
            self._frame_at = 0.0
            self.refresh()
            if self._live:
                self._live.stop()

    def refresh(self) -> None:
        """Show what is new on the board."""
        now = time.monotonic()
        if now - self._frame_at < _FRAME_SECONDS:
            return
        self._frame_at, notes = now, self._board.notes()
        for number in sorted(notes.keys() - self._told):
            self._announce(number, notes[number])
        if self._quiet:
            return
        going = {number: note for number, note in notes.items() if note["status"] == "running"}
        done = len(self._told) + sum(map(_share_done, going.values()))
        left = (now - self._start) * (len(self._folders) / done - 1) if done >= 0.01 else None
        text = f"{len(self._told):,} of {len(self._folders):,} runs done, {len(going):,} running"
        text += "" if left is None else f", about {Seconds.of(max(round(left), 1)).brief()} left"
        if self._live:
            self._live.update(self._bars(going, done, text), refresh=True)
        elif now - self._line_at >= _LINE_SECONDS and going:
            self._say(text)

    def _announce(self, number: int, note: Note) -> None:
        folder = self._folders[number]
        for warning in note.get("warnings", [])[self._warned[number] :]:
            self._say(f"gradwire: warning: {folder.name}: {warning}")
            self._warned[number] += 1
        if note["status"] != "running":
            self._told.add(number)
            if not self._quiet:
                place = f"[{len(self._told):{len(str(len(self._folders)))}}/{len(self._folders)}]"
                result = _score(folder) if note["status"] == "finished" else ""
                self._say(f"{place} {note['status']:<11} {folder.name}  {result}".rstrip())

    def _bars(self, going: dict[int, Note], done: float, text: str) -> Table:
        table = Table.grid(padding=(0, 2))
        for _ in range(2):
            table.add_column(no_wrap=True)
        for number, note in list(going.items())[:_MOST_BARS]:
            place = f"{note['round']:,}/{note['rounds']:,}" if "round" in note else "starting"
            bar = ProgressBar(note.get("rounds", 1), note.get("round", 0), width=16)
            table.add_row(bar, Text(printable(f"{self._folders[number].name}  {place}")))
        table.add_row(ProgressBar(len(self._folders), done, width=16), Text(text, "bold"))
        return table

    def _say(self, text: str) -> None:
        self._line_at = time.monotonic()
        if self._live:
            self._live.console.print(Text(printable(text)), soft_wrap=True)
        else:
            print(printable(text), file=sys.stderr, flush=True)


def _share_done(note: Note) -> float:
    """Return the completed fraction of the rounds that were left when this job took the run."""
    if "round" not in note:
        return 0.0
    return float((note["round"] - note["first_round"]) / max(note["rounds"] - note["first_round"], 1))


def _score(folder: Path) -> str:
    with suppress(StorageError):
        log = read_log(folder, ("eval",))
        if last := {name: column[-1] for name, column in log.tables["eval"].items() if len(column)}:
            return f"test {scores(last, metrics=metrics_of(log))}"
    return ""
