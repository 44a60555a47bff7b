"""Doing each run of a sweep in a forked process, which shares the loaded data and can crash alone."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gradwire import launcher
from gradwire.comm.transport import Alone, Transport
from gradwire.data import Data
from gradwire.errors import GradwireError
from gradwire.storage import files
from gradwire_experiments.config.run_config import Config
from gradwire_experiments.processes import exits, forking, sentinel
from gradwire_experiments.processes.forking import Child
from gradwire_experiments.processes.watchdog import Watchdog
from gradwire_experiments.sweep.board import BoardProgress
from gradwire_experiments.sweep.queue import OUTPUT, Datasets, Ending, RunQueue, attempt
from gradwire_experiments.training.job import prepare
from gradwire_experiments.training.runner import execute, start


def warm_up(configs: list[Config]) -> None:
    """Run one step, so that PyTorch and the kernels do their lazy loading once, before the runs are forked."""
    dense = all(config.aggregator.table() == {"name": "mean"} and not config.downlink for config in configs)
    settings = {"workers": 1, "device": "cpu", "model": "logreg", "aggregator": "mean" if dense else "sign"}
    data = {"name": "synthetic", "examples": 16, "test_examples": 16}
    prepare(Config.build(settings | {"data": data})).step()


def do_runs(queue: RunQueue, datasets: Datasets, slots: int, procs_per_run: int) -> None:
    """Keep `slots` runs going until the board has no more."""
    children: dict[int, Child[Ending]] = {}
    try:
        while True:
            queue.tick()
            while len(children) < slots and (number := queue.board.take()) is not None:
                try:
                    data = datasets.of(queue.configs[number])
                    children[number] = Child(partial(_run, queue, number, data, procs_per_run))
                except (GradwireError, OSError) as error:
                    queue.end(number, Ending("failed", exits.describe(error)))
            if not children:
                return
            forking.wait(children.values())
            for number in [number for number, child in children.items() if child.done]:
                queue.end(number, _ending(children.pop(number), queue.folders[number]))
    finally:
        for child in children.values():
            child.kill()


def _ending(child: Child[Ending], folder: Path) -> Ending:
    try:
        return child.result()
    except GradwireError as error:
        return Ending("failed", exits.describe(error))
    except ChildProcessError as error:
        return Ending("failed", f"{error}. {sentinel.cause(folder)}".strip())


def _run(queue: RunQueue, number: int, data: Data, processes: int) -> Ending:
    config, folder = queue.configs[number], queue.folders[number]
    with files.writing(folder):
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        (folder / sentinel.FAILURE).unlink(missing_ok=True)
        output = os.open(folder / OUTPUT, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout = sys.stderr = open(output, "w", 1, "utf-8", "replace")  # noqa: SIM115

    progress = BoardProgress(queue.board, number)

    def train(transport: Transport, watchdog: Watchdog) -> None:
        execute(config, folder, transport, progress, watchdog, data=data)

    run: Callable[[], object] = partial(forking.fork_ranks, processes, config.timeout, train)
    # Pipelines and SyncBatchNorm choose their own processes, unless a launcher has started this one.
    if own := (config.pipeline or config.model.sync_batchnorm) and not launcher.detect():
        run = partial(start, config, folder, queue.procs_per_run, progress, data=data)
    if own or processes > 1:
        ending = attempt(run, folder)
        cause = ending.status == "failed" and sentinel.cause(folder)
        return Ending("failed", cause) if cause else ending
    watchdog = Watchdog(0, config.timeout)
    with watchdog.guarding():
        return attempt(lambda: train(Alone(), watchdog), folder)
