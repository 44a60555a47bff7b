"""When a fork is safe, and what a parent learns from a forked process."""

import os
import signal

import pytest

from gradwire import ConfigError
from gradwire_experiments.processes import forking
from gradwire_experiments.processes.fork_safety import can_fork


@pytest.mark.parametrize(
    ("device", "threads", "safe"),
    [("cpu", 1, True), ("cpu", 2, False), ("cuda", 1, False), ("xla", 1, False)],
)
def test_only_one_thread_on_the_cpu_forks(device, threads, safe):
    assert can_fork(device, threads) == safe


def test_a_child_gives_its_result_its_error_or_how_it_died():
    def refuse():
        raise ConfigError("is wrong.", "key")

    assert forking.Child(lambda: bytes(2**20)).result() == bytes(2**20)  # more than a pipe holds
    with pytest.raises(ConfigError, match="key: is wrong"):
        forking.Child(refuse).result()
    with pytest.raises(ChildProcessError, match="exit code 0"):
        forking.Child(lambda: os._exit(0)).result()
    with pytest.raises(ChildProcessError, match="killed by SIGKILL"):
        forking.Child(lambda: signal.raise_signal(signal.SIGKILL)).result()
