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
    """Record a failure, unless another came first and probably caused it."""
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
    """The failure that was claimed in this folder, if there is one."""
    try:
        return Path(folder, FAILURE).read_text("utf-8", "replace").strip()
    except OSError:
        return ""


class Sentinel:
    """Each line on the pipe is JSON, and sets some of: rank, timeout, job, folder, attempt, writes, announced, done."""

    def __init__(self, pid: int, pipe: int, memory: int, launcher: int | None = None) -> None:
        self._pid, self._pipe, self._launcher = pid, pipe, launcher
        self._slots = memoryview(mmap.mmap(memory, 0)).cast("q")
        self._told: dict[str, Any] = {"rank": 0, "timeout": 0, "folder": None, "done": False}

    def watch(self) -> None:
        """Return when the rank has gone, or no longer needs watching."""
        text, seen, idle, since_failure = b"", (0, 0), 0.0, 0.0
        while not self._told["done"]:
            if select.select([self._pipe], [], [], TICK_SECONDS)[0]:
                if not (data := os.read(self._pipe, 65536)):
                    return self._gone()
                *lines, text = (text + data).split(b"\n")
                for line in lines:
                    self._told |= json.loads(line)
                idle = 0.0
                continue
            if os.getppid() != self._pid:  # a child of the rank may hold the pipe open
                return self._gone()
            # While a rank waits for the others it only has to be alive. Ticks are counted, and not the
            # clock's time, so that a job that was suspended as a whole is not taken for stalled.
            progress = (self._slots[BEATS], self._slots[PULSE] * self._slots[WAITING])
            seen, idle = progress, idle + TICK_SECONDS if progress == seen else 0.0
            if 0 < self._told["timeout"] <= idle:
                self._stalled()
            since_failure += TICK_SECONDS * bool(self._failure())
            if since_failure > _GRACE_SECONDS:
                self._kill(signal.SIGKILL)
        return None

    def _stalled(self) -> None:
        self._announce(
            f"rank {self._told['rank']} has made no progress for {self._told['timeout']:g} s{self._place()}. "
            "If it is only slow, raise `timeout`."
        )
        self._kill(signal.SIGUSR2)  # it prints its stack
        time.sleep(TICK_SECONDS)
        self._kill(signal.SIGKILL)
        self._told["timeout"] = 0

    def _gone(self) -> None:
        self._announce(f"rank {self._told['rank']} exited or was killed{self._place()}.")
        if self._launcher is not None and self._told.get("first"):
            # If a rank exits with 0, MPICH's mpirun ends the others and reports success. This is PMI's abort.
            time.sleep(TICK_SECONDS)  # it drops output that it has not forwarded yet
            with suppress(OSError):
                os.write(self._launcher, b"cmd=abort exitcode=1\n")
        if self._told["folder"] and self._told["writes"]:
            from gradwire.storage.log_writer import mark_failed

            mark_failed(
                Path(self._told["folder"]), self._told["attempt"], self._failure() or "a rank has died."
            )

    def _announce(self, message: str) -> None:
        first = claim(self._told.get("job"), message) and claim(self._told["folder"], message)
        if first and not self._told.get("announced"):
            self._told["announced"] = self._told["first"] = True
            with suppress(OSError):
                os.write(2, f"gradwire: {message}\n".encode())

    def _place(self) -> str:
        round, worker = self._slots[ROUND], self._slots[WORKER]
        if self._told.get("job") and not self._told["folder"]:
            return ""
        return (f" in round {round}" if round else " before the first round") + (
            f", while it ran worker {worker}" if worker >= 0 else ""
        )

    def _failure(self) -> str:
        causes = map(cause, filter(None, (self._told["folder"], self._told.get("job"))))
        return next(filter(None, causes), "")

    def _kill(self, number: int) -> None:
        if os.getppid() == self._pid:
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)


if __name__ == "__main__":
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"):  # those are meant for the rank
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    Sentinel(*map(int, sys.argv[1:])).watch()
