"""The processes that a launcher has started, before they have a run to do."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from gradwire import launcher
from gradwire.comm.transport import Transport, connect
from gradwire.devices import find_device
from gradwire.errors import ConfigError, GradwireError, TransportError
from gradwire_experiments.config.run_config import Config
from gradwire_experiments.processes.rank import own_rank
from gradwire_experiments.processes.watchdog import Watchdog

T = TypeVar("T")


@contextmanager
def connected(
    read: Callable[[], T], configs_of: Callable[[T], list[Config]], procs: int | None, options: object
) -> Iterator[tuple[T, Transport, Watchdog]]:
    """What `read` gives, once the ranks are connected, watched, and sure to have the same configs and `options`.

    An error in reading waits until they are connected, so that one of them speaks for all.
    """
    started, fault = launcher.detect(), None
    try:
        configs = configs_of(loaded := read())
        device = find_device(configs[0].device, started.local_rank if started else 0)
    except GradwireError as error:
        configs, device, fault = [Config()], find_device("cpu"), error
    timeouts = [config.timeout for config in configs]
    watchdog = Watchdog(own_rank() or 0, max(timeouts) if all(timeouts) else 0)
    with watchdog.guarding():
        world = connect(configs[0].transport, device)
        watchdog.follow(world)

        def check() -> object:
            if fault:
                raise fault
            if procs not in (None, world.size):
                problem = f"is {procs}, but the launcher has started {world.size}. Leave it out."
                raise ConfigError(problem, "--procs")
            return options, hashlib.sha256(repr([config.table() for config in configs]).encode()).digest()

        first, *others = world.run_everywhere("reading the config", check)
        if any(other != first for other in others):
            raise TransportError("the ranks were given different configs, folders or options.")
        yield loaded, world, watchdog
