"""A small process beside each rank, which notices what the rank cannot: that it has died or stalled.

The rank writes its progress into a few bytes of shared memory, and holds a pipe open to this process. The
first to learn of a failure writes it to a file in the run's folder, where the other sentinels look for it
and end their own ranks. Rank 0's sentinel then marks the log as failed.
"""

import json
import mmap
import os
import select
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

FAILURE = "logs/failure.txt"
BEATS, PULSE, WAITING, ROUND, WORKER = range(5)  # the slots in the shared memory, of 8 bytes each
TICK_SECONDS = 0.2
_GRACE_SECONDS = 2.0  # for a rank to end by itself after a failure


def claim(folder: Path | str | None, message: str) -> bool:
    """Record a failure in a folder. Gives False if another came first, and probably caused this one."""
    try:
        if folder:
            with open(Path(folder, FAILURE), "x", encoding="utf-8", errors="replace") as file:
                file.write(f"{message}\n")
    except FileExistsError:
        return False
    except OSError:
        pass
    return True


def cause(folder: Path | str) -> str:
    """Read the failure that was recorded in this folder. It is empty if there is none."""
    try:
        return Path(folder, FAILURE).read_text("utf-8", "replace").strip()
    except OSError:
        return ""


class Sentinel:
    """Watches one rank, which sends its settings on the pipe as lines of JSON.

    They set `rank`; `timeout`, in seconds; the `sweep`'s and the run's `folder`; the run's `attempt`; whether
    the rank `writes` the log; whether it has `announced` a failure itself; and whether it is `done`.
    """

    def __init__(self, pid: int, pipe: int, memory: int, launcher: int | None = None) -> None:
        self._pid, self._pipe, self._launcher = pid, pipe, launcher
        self._slots = memoryview(mmap.mmap(memory, 0)).cast("q")
        self._settings: dict[str, Any] = {"rank": 0, "timeout": 0, "folder": None, "done": False}

    def watch(self) -> None:
        """Watch the rank until it has gone, or no longer needs watching."""
        text, seen, idle, since_failure = b"", (0, 0), 0.0, 0.0
        while not self._settings["done"]:
            if select.select([self._pipe], [], [], TICK_SECONDS)[0]:
                if not (data := os.read(self._pipe, 65536)):
                    return self._rank_died()
                *lines, text = (text + data).split(b"\n")
                for line in lines:
                    self._settings |= json.loads(line)
                idle = 0.0
                continue
            if os.getppid() != self._pid:  # a child of the rank may hold the pipe open
                return self._rank_died()
            # While a rank waits for the others it only has to be alive. Ticks are counted, and not the
            # clock's time, so that a job that was suspended as a whole is not taken for stalled.
            progress = (self._slots[BEATS], self._slots[PULSE] * self._slots[WAITING])
            seen, idle = progress, idle + TICK_SECONDS if progress == seen else 0.0
            if 0 < self._settings["timeout"] <= idle:
                self._rank_stalled()
            since_failure += TICK_SECONDS * bool(self._failure())
            if since_failure > _GRACE_SECONDS:
                self._kill(signal.SIGKILL)
        return None

    def _rank_stalled(self) -> None:
        rank, timeout = self._settings["rank"], self._settings["timeout"]
        self._announce(
            f"rank {rank} has made no progress for {timeout:g} s{self._round_and_worker()}. "
            "If it is only slow, raise `timeout`."
        )
        self._kill(signal.SIGUSR2)  # it prints its stack
        time.sleep(TICK_SECONDS)
        self._kill(signal.SIGKILL)
        self._settings["timeout"] = 0

    def _rank_died(self) -> None:
        self._announce(f"rank {self._settings['rank']} exited or was killed{self._round_and_worker()}.")
        if self._launcher is not None and self._settings.get("first"):
            # If a rank exits with 0, MPICH's mpirun ends the others and reports success. This is PMI's abort.
            time.sleep(TICK_SECONDS)  # it drops output that it has not forwarded yet
            with suppress(OSError):
                os.write(self._launcher, b"cmd=abort exitcode=1\n")
        if self._settings["folder"] and self._settings["writes"]:
            from gradwire.storage.log_writer import mark_failed

            mark_failed(
                Path(self._settings["folder"]),
                self._settings["attempt"],
                self._failure() or "a rank has died.",
            )

    def _announce(self, message: str) -> None:
        first = claim(self._settings.get("sweep"), message) and claim(self._settings["folder"], message)
        if first and not self._settings.get("announced"):
            self._settings["announced"] = self._settings["first"] = True
            with suppress(OSError):
                os.write(2, f"gradwire: {message}\n".encode())

    def _round_and_worker(self) -> str:
        round, worker = self._slots[ROUND], self._slots[WORKER]
        if self._settings.get("sweep") and not self._settings["folder"]:
            return ""
        return (f" in round {round}" if round else " before the first round") + (
            f", while it ran worker {worker}" if worker >= 0 else ""
        )

    def _failure(self) -> str:
        causes = map(cause, filter(None, (self._settings["folder"], self._settings.get("sweep"))))
        return next(filter(None, causes), "")

    def _kill(self, number: int) -> None:
        if os.getppid() == self._pid:
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)


if __name__ == "__main__":
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"):  # those are meant for the rank
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    Sentinel(*map(int, sys.argv[1:])).watch()
