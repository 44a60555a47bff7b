"""The rule for when a process may fork. It imports no torch, so that reports can use it too."""

import sys


def can_fork(device_type: str, threads: int) -> bool:
    """Say whether a process that has computed on this type of device, with so many threads, may fork.

    An accelerator's runtime does not survive a fork, nor do other threads, nor macOS's system libraries.
    """
    return sys.platform == "linux" and device_type == "cpu" and threads == 1
