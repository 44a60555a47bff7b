"""Signals that ask a run to stop. They only set a flag: the processes agree on it between rounds."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOPPING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_noting: list[list[int]] = []  # a sweep must hear of a signal that comes during one of its runs


@contextmanager
def handled(handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler` with the number of each stopping signal. Only the main thread can."""
    before = {}
    if threading.current_thread() is threading.main_thread():
        before = {number: signal.signal(number, lambda got, _: handler(got)) for number in STOPPING}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, signal.SIG_DFL if old is None else old)


@contextmanager
def noted(impatient: bool) -> Iterator[list[int]]:
    """A list of the signals so far. If `impatient`, a second Ctrl-C does not wait for the round's end."""
    received: list[int] = []

    def note(number: int) -> None:
        if impatient and number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        for each in _noting:
            each.append(number)

    _noting.append(received)
    try:
        with handled(note):
            yield received
    finally:
        _noting[:] = [each for each in _noting if each is not received]
