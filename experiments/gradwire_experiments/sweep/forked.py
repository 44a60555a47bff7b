"""Each run in a forked process: it shares the data that is loaded, starts clean, and can crash alone."""

import multiprocessing
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Generic, TypeVar

from gradwire import launcher
from gradwire.comm.transport import Alone, Transport
from gradwire.data import Data
from gradwire.devices import find_device, is_xla
from gradwire.errors import GradwireError
from gradwire.storage import files
from gradwire_experiments.config.run_config import Config
from gradwire_experiments.processes import exits, forking, sentinel
from gradwire_experiments.processes.watchdog import Watchdog
from gradwire_experiments.sweep.board import Poster
from gradwire_experiments.sweep.work import OUTPUT, Datasets, Ending, Job, attempt
from gradwire_experiments.training.job import prepare
from gradwire_experiments.training.runner import execute, start

T = TypeVar("T")

TICK_SECONDS = 0.1


def possible(configs: list[Config]) -> bool:
    """Whether these runs can be forked: CUDA, XLA and OpenMP's threads do not survive it."""
    on_cpu = all(
        find_device(name).type == "cpu" and not is_xla(name) for name in {config.device for config in configs}
    )
    return sys.platform == "linux" and on_cpu and all(config.threads == 1 for config in configs)


def warm_up(configs: list[Config]) -> None:
    """Load what PyTorch and the kernels put off until a first step, so that no run has to again."""
    dense = all(config.aggregator.table() == {"name": "mean"} and not config.downlink for config in configs)
    settings = {"workers": 1, "device": "cpu", "model": "logreg", "aggregator": "mean" if dense else "sign"}
    data = {"name": "synthetic", "examples": 16, "test_examples": 16}
    prepare(Config.build(settings | {"data": data})).step()


class Child(Generic[T]):
    """A function, called in a forked process."""

    def __init__(self, work: Callable[[], T]) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, writer = context.Pipe(duplex=False)
        self._process = context.Process(target=self._main, args=(work, os.getpid(), writer))
        with writer:
            self._process.start()

    @staticmethod
    def _main(work: Callable[[], T], parent: int, writer: Connection) -> None:
        forking.settle(parent)
        os.environ.pop("PMI_FD", None)  # it is no rank, so its watchdog must not report its death to mpirun
        try:
            writer.send(work())
        except GradwireError as error:
            writer.send(error)
        except KeyboardInterrupt:
            os._exit(exits.INTERRUPTED)

    @property
    def over(self) -> bool:
        """Whether `result` would return at once."""
        return self.pipe.poll() or self._process.exitcode is not None

    def result(self) -> T:
        """What it returned. Raises its `GradwireError`, or `ChildProcessError` if it died."""
        while not self.over:
            self.pipe.poll(TICK_SECONDS)
        with self.pipe, suppress(EOFError):
            if self.pipe.poll():
                result: T = self.pipe.recv()
                self._process.join(5)
                self.kill()
                if isinstance(result, GradwireError):
                    raise result
                return result
        self._process.join()
        raise ChildProcessError(f"its process died ({forking.ending(self._process.exitcode)})")

    def kill(self) -> None:
        """End it, if it has not ended."""
        self._process.kill()
        self._process.join()


def work_through(job: Job, datasets: Datasets, slots: int, procs_per_run: int) -> None:
    """Keep `slots` runs going until the board has no more."""
    children: dict[int, Child[Ending]] = {}
    try:
        while True:
            job.tick()
            while len(children) < slots and (number := job.board.take()) is not None:
                try:
                    data = datasets.of(job.configs[number])
                    children[number] = Child(partial(_run, job, number, data, procs_per_run))
                except (GradwireError, OSError) as error:
                    job.end(number, ("failed", exits.describe(error)))
            if not children:
                return
            wait([child.pipe for child in children.values()], TICK_SECONDS)
            for number in [number for number, child in children.items() if child.over]:
                job.end(number, _ending(children.pop(number), job.folders[number]))
    finally:
        for child in children.values():
            child.kill()


def _ending(child: Child[Ending], folder: Path) -> Ending:
    try:
        return child.result()
    except GradwireError as error:
        return "failed", exits.describe(error)
    except ChildProcessError as error:
        return "failed", f"{error}. {sentinel.cause(folder)}".strip()


def _run(job: Job, number: int, data: Data, processes: int) -> Ending:
    config, folder = job.configs[number], job.folders[number]
    with files.writing(folder):
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        (folder / sentinel.FAILURE).unlink(missing_ok=True)
        output = os.open(folder / OUTPUT, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout = sys.stderr = open(output, "w", 1, "utf-8", "replace")  # noqa: SIM115

    poster = Poster(job.board, number)

    def train(transport: Transport, watchdog: Watchdog) -> None:
        execute(config, folder, transport, poster, watchdog, data=data)

    work: Callable[[], object] = partial(forking.fork, processes, config.timeout, train)
    # These decide their own processes, unless a launcher has started this one.
    if own := (config.pipeline or config.model.sync_batchnorm) and not launcher.detect():
        work = partial(start, config, folder, job.procs_per_run, poster, data=data)
    if own or processes > 1:
        status, message = attempt(work, folder)
        return status, (status == "failed" and sentinel.cause(folder)) or message
    watchdog = Watchdog(0, config.timeout)
    with watchdog.guarding():
        return attempt(lambda: train(Alone(), watchdog), folder)
