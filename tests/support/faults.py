"""An aggregator that goes wrong on purpose, in a given round and worker."""

import os
import signal
import sys
import time
from dataclasses import dataclass

from gradwire import Aggregator


@dataclass(frozen=True)
class Faulty(Aggregator):
    fault: str = "none"
    worker: int = 1
    round: int = 3
    seconds: float = 0.0  # that each worker takes

    def aggregate(self, group, update, layout, echo=None):
        due = group.round == self.round and not os.environ.get("MENDED")
        if due and self.fault == "disagree" and os.environ.get("PMI_RANK", os.environ.get("RANK")) == "1":
            return group.max(update)

        def send(worker):
            time.sleep(self.seconds)
            if due and worker == self.worker:
                self._go_wrong()
            x = update(worker)
            if echo:
                echo(worker, x)
            return x

        return group.mean(send)

    def _go_wrong(self):
        match self.fault:
            case "raise":
                raise ZeroDivisionError("planted")
            case "sys.exit":
                sys.exit(0)
            case "exit":
                os._exit(0)
            case "stall":
                time.sleep(1000)
            case name if name.startswith("SIG"):
                os.kill(os.getpid(), getattr(signal, name))
