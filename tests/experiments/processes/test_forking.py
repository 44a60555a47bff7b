"""When a fork is safe, and what a parent learns from a forked process."""

import os
import signal

import pytest

from gradwire import ConfigError
from gradwire_experiments.processes import forking


@pytest.mark.parametrize(
    ("device", "threads", "run", "sweep"),
    [("cpu", 1, True, True), ("cpu", 2, False, False), ("cuda", 1, False, False), ("xla", 1, True, False)],
)
def test_only_one_thread_without_cuda_forks_and_a_sweep_on_xla_does_not(
    device, threads, run, sweep, monkeypatch
):
    monkeypatch.setattr("gradwire.devices.find_spec", lambda name: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    assert forking.can_fork(device, threads) == run
    assert forking.can_fork(device, threads, for_sweep=True) == sweep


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
