"""`run`: from a config to a finished folder, on one process, on forked ones or under a launcher."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Literal

import torch.distributed as dist

from gradwire import launcher
from gradwire.data import Data
from gradwire.devices import find_device
from gradwire.errors import ConfigError, GradwireError, TransportError
from gradwire.simulation import Simulation
from gradwire.storage.log import Log, read_log
from gradwire.transport import Alone, Transport, connect
from gradwire_experiments import environment, estimate, folder, forking, job
from gradwire_experiments.config import Config, ConfigLike, load_config
from gradwire_experiments.overrides import Overrides
from gradwire_experiments.progress import Display, Progress, Warnings
from gradwire_experiments.training import Training
from gradwire_experiments.watchdog import Watchdog


def run(
    config: ConfigLike = None,
    overrides: Overrides = (),
    *,
    out: Path | str | None = None,
    procs: int | Literal["auto"] | None = None,
    progress: bool = False,
) -> Log:
    """Train, or continue the run in `out`, and give its log. A finished run is left alone.

    `config` is a recipe's name, a file, a table or a `Config`. Under mpirun or torchrun every rank calls
    this. Otherwise it runs in this process, or forks `procs`; "auto" is one for each core, where that pays.
    A pipeline or `sync_batchnorm` forks the processes that it needs.
    A run that ends early raises `Diverged` or `Interrupted`.
    """
    name = Path(config).stem if isinstance(config, str | Path) else "run"
    given = None if out is None else Path(out).expanduser()
    display = Display() if progress else Warnings()
    started = launcher.detect()
    if not (started or dist.is_initialized()):
        return read_log(start(load_config(config, overrides), given, procs, display, name))

    # Errors wait until the ranks are connected, so that one of them speaks for all.
    loaded: Config | GradwireError
    try:
        loaded = load_config(config, overrides)
        device = find_device(loaded.device, started.local_rank if started else 0)
    except GradwireError as error:
        loaded, device = error, find_device("cpu")
    settings = loaded if isinstance(loaded, Config) else Config()
    watchdog = Watchdog(started.rank if started else dist.get_rank(), settings.timeout)
    with watchdog.guarding():
        transport = connect(settings.transport, device)
        watchdog.follow(transport)

        def check() -> object:
            if isinstance(loaded, GradwireError):
                raise loaded
            if procs not in (None, "auto", transport.size):
                raise ConfigError(
                    f"is {procs}, but the launcher has started {transport.size}. Leave it out.", "--procs"
                )
            return loaded.table(), given

        first, *others = transport.agree("reading the config", check)
        if any(other != first for other in others):
            raise TransportError("the ranks were given different configs or folders.")
        place = execute(settings, given, transport, display, watchdog, name)
    return read_log(place)


def execute(
    config: Config,
    out: Path | None,
    transport: Transport,
    progress: Progress,
    watchdog: Watchdog | None = None,
    name: str = "run",
    data: Data | None = None,
) -> Path:
    """Do a run on processes that are connected already, and give its folder."""
    first, started = transport.rank == 0, launcher.detect()
    if (
        out
        and transport.agree("looking at the folder", lambda: first and _is_finished(config, out, progress))[0]
    ):
        return out
    made: list[Simulation] = []

    def set_up() -> None:
        made.append(job.prepare(config, transport, data))
        job.check_processes(made[0], transport.size)
        here = min(started.local_size, transport.size) if started else 1
        estimate.needs(config, made[0], out or Path("runs"), transport.size, here).check()

    transport.agree("setting up", set_up)
    place = (
        out or transport.agree("choosing a folder", lambda: folder.create_new(name) if first else Path())[0]
    )
    with _sparing_the_collector():
        _train(config, made.pop(), place, progress, transport, watchdog)
    return place


def start(
    config: Config,
    out: Path | None,
    procs: int | Literal["auto"] | None,
    progress: Progress,
    name: str = "run",
    data: Data | None = None,
) -> Path:
    """Do a run without a launcher, and give its folder. By default it takes the fewest processes that it can."""
    if out and _is_finished(config, out, progress):
        return out
    sim = job.prepare(config, Alone(), data)
    fewest = job.fewest_processes(sim)
    processes = forking.count(sim, procs if isinstance(procs, int) else None)
    processes = fewest if procs is None or (procs == "auto" and config.transport == "mpi") else processes
    if config.transport == "mpi" and processes > 1:
        raise ConfigError(
            f'"mpi" needs mpirun to start the processes: mpirun -n {processes} gradwire run ...', "transport"
        )
    while True:
        needs = estimate.needs(config, sim, out or Path("runs"), processes, processes)
        if procs != "auto" or processes == fewest or needs.memory_bytes < needs.memory_limit_bytes * 0.8:
            break
        processes = max(processes // fewest // 2, 1) * fewest
    needs.check()
    transport = connect("mpi") if config.transport == "mpi" else Alone()
    place = out or folder.create_new(name)
    with _sparing_the_collector():
        if processes == 1:
            _train(config, sim, place, progress, transport, None)
        else:
            forking.fork(processes, config.timeout, partial(_train, config, sim, place, progress))
    return place


@contextmanager
def _sparing_the_collector() -> Iterator[None]:
    """Or a large cohort would have it search all that is loaded in each round, which also unshares a fork's pages."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _train(
    config: Config,
    sim: Simulation,
    out: Path,
    progress: Progress,
    transport: Transport,
    watchdog: Watchdog | None,
) -> None:
    Training(config, job.join(sim, transport), out, progress, watchdog).run()


def _is_finished(config: Config, out: Path, progress: Progress) -> bool:
    log, table = folder.earlier_run(out, config), config.table()
    if not (log and folder.is_finished(log, config) and os.path.exists(out / "model.pt")):
        return False
    if table["data"].get("path") != log.config["data"].get("path"):
        environment.check_data(log, config.data.load().fingerprint())
    for key, digest in environment.file_digests(table).items():
        if log.environment["files"].get(key) != digest:
            progress.warn(
                f"the file in {key} has changed since the run in {out} finished. These are the old results."
            )
    if isinstance(progress, Display):
        print(f"{out} has finished already, and is left as it is.", file=sys.stderr)
    return True
