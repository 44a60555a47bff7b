"""The stored runs' model. Their logs hold this file's digest, so it never changes."""

from torch import nn


def tiny():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
