"""Starting a process for each core without a launcher. They are forked, so they share the data's memory."""

import ctypes
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist

from gradwire.comm.transport import Distributed, Transport
from gradwire.errors import ConfigError, GradwireError, TransportError
from gradwire.simulation import Simulation
from gradwire_experiments.processes import signals
from gradwire_experiments.processes.watchdog import Watchdog

Procs = int | Literal["auto"] | None  # so many, one for each core where that pays, or the fewest
Work = Callable[[Transport, Watchdog], None]

CANNOT_FORK = "needs Linux, the CPU and threads = 1. Start the processes with torchrun or mpirun."

_GRACE_SECONDS = 3.0


def can_fork(sim: Simulation) -> bool:
    """CUDA does not survive a fork, nor do OpenMP's threads, nor macOS's system libraries."""
    return sys.platform == "linux" and sim.host.device.type == "cpu" and sim.settings.threads == 1


def check_count(flag: str, processes: int | None) -> None:
    """For callers from Python, whose numbers the command line has not checked."""
    if processes is not None and processes < 1:
        raise ConfigError(f"must be at least 1, not {processes}.", flag)


def fork(processes: int, timeout_seconds: float, work: Work) -> None:
    """Do `work` on each of some new processes. An error that they all raise is raised here."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="gradwire-") as meeting, reader, writer:
        place = (processes, Path(meeting), os.getpid(), timeout_seconds, work, writer)
        children = [context.Process(target=_child, args=(rank, *place)) for rank in range(processes)]
        received: list[int] = []

        def forward(number: int) -> None:
            if number == signal.SIGINT and number in received:
                raise KeyboardInterrupt
            received.append(number)
            for child in children:
                with suppress(ProcessLookupError):
                    if child.pid and child.exitcode is None:
                        os.kill(child.pid, number)

        try:
            for child in children:
                child.start()
            with signals.handled(forward):
                outcomes = _supervise(children, reader)
        finally:
            for child in children:
                if child.pid:
                    child.kill()
                    child.join()
    if len(outcomes) < processes:
        codes = ", ".join(f"rank {rank}: {ending(child.exitcode)}" for rank, child in enumerate(children))
        raise TransportError(f"the run has failed ({codes}).")
    if outcomes[0]:
        raise outcomes[0]


def _supervise(
    children: list[multiprocessing.context.ForkProcess], reader: Connection
) -> dict[int, GradwireError | None]:
    """What each rank said as it ended in good order. Once one has gone otherwise, the rest get little time."""
    outcomes, deadline = dict[int, GradwireError | None](), float("inf")
    while time.monotonic() < deadline:
        gone = {rank for rank, child in enumerate(children) if child.exitcode is not None}
        while reader.poll():
            outcomes.update([reader.recv()])
        if len(gone) == len(children):
            break
        if gone - outcomes.keys():
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        wait([reader, *(child.sentinel for rank, child in enumerate(children) if rank not in gone)], 0.2)
    return outcomes


def settle(parent: int) -> None:
    """In a process that was just forked: compute on one thread, and die when the parent does."""
    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    torch.set_num_threads(1)


def _child(
    rank: int, size: int, meeting: Path, parent: int, timeout_seconds: float, work: Work, outcome: Connection
) -> None:
    settle(parent)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    watchdog, error = Watchdog(rank, timeout_seconds), None
    try:
        with watchdog.guarding():
            store = dist.FileStore(str(meeting / "store"), size)
            transport = Distributed.start("cpu", store=store, rank=rank, world_size=size)
            watchdog.follow(transport)
            work(transport, watchdog)
    except GradwireError as raised:
        error = raised
    outcome.send((rank, None if rank else error))


def ending(code: int | None) -> str:
    """How a process ended, from its exit code."""
    return f"killed by {signal.Signals(-code).name}" if code and code < 0 else f"exit code {code}"
