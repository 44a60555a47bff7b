"""Simulations in which each worker minimises a parabola of its own."""

import numpy as np
import torch
from torch import nn

from gradwire import Settings, Simulation
from gradwire.data import Data
from gradwire.data.resident import Arrays


class Point(nn.Module):
    """One number x. An example (h, a) has the loss h (x − a)² / 2, or with `linear` the loss x."""

    def __init__(self, linear=False):
        super().__init__()
        self.x, self.linear = nn.Parameter(torch.zeros(1)), linear

    def forward(self, examples):
        h, a = examples.T
        return self.x.expand(len(h)) if self.linear else h * (self.x - a) ** 2 / 2


def simulate(clients, model=None, loss=lambda outputs, _: outputs.mean(), **settings):
    inputs = np.array([example for client in clients for example in client], np.float32)
    examples = Arrays(inputs, np.zeros(len(inputs), np.float32))
    owners = np.repeat(np.arange(len(clients)), [len(client) for client in clients])
    data = Data(examples, examples, None, inputs.shape[1:], clients=owners)
    settings = Settings.build({"workers": len(clients), "device": "cpu", **settings})
    return Simulation(model or Point(), data, settings, partition="natural", loss=loss)


def path(sim, rounds):
    """x after each round."""
    return [(sim.step(), sim.model.weights[0].item())[1] for _ in range(rounds)]


# Curvatures 1 and 3, minima 0 and 4: the optimum of their mean is 3.
TWO = [[(1, 0)], [(3, 4)]]
FOUR = [[(1, 0)], [(3, 4)], [(2, -1)], [(2, 7)]]  # likewise
