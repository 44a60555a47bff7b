"""Plugins for the sweeps' tests: a data set that counts its readings, and an SGD that waits or goes wrong."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from gradwire_algorithms.training.sgd import SGD


class Points(torch.utils.data.Dataset):
    """With `drift`, each reading changes the next: a run that follows another would see other data."""

    def __init__(self, count, drift):
        self.inputs = torch.randn(count, 8, generator=torch.Generator().manual_seed(count))
        self.targets, self.drift = self.inputs[:, :4].argmax(1).tolist(), drift

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        self.inputs[index] += self.drift
        return self.inputs[index], self.targets[index]


def points(drift=0.0):
    if readings := os.environ.get("READINGS"):
        with open(readings, "a") as file:
            file.write(f"{os.getpid()}\n")
    return Points(48, drift), Points(16, drift)


@dataclass(frozen=True, kw_only=True)
class Wayward(SGD):
    fault: str = "none"

    def round(self, sim):
        if sim.round == 4 and sim.settings.seed == 1 and (gate := os.environ.get("GATE")):
            Path(gate, f"waiting-{os.getpid()}").touch()
            while not Path(gate, "open").exists():
                time.sleep(0.02)
        if (
            sim.round == 3
            and not os.environ.get("MENDED")
            and sim.dispatcher.transport.rank == sim.dispatcher.transport.size - 1
        ):
            if self.fault == "raise":
                raise ZeroDivisionError("planted")
            if self.fault == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault == "signal":
                signal.raise_signal(signal.SIGUSR1)
            if self.fault == "stall":
                time.sleep(1000)
        super().round(sim)
