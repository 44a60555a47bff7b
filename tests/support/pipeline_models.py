"""Small models with what makes a cut hard, and an aggregator that tells what it was given."""

import os
import signal
from dataclasses import dataclass

import torch
from torch import nn

from gradwire import Aggregator


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        self.bn1, self.bn2, self.relu = nn.BatchNorm2d(width), nn.BatchNorm2d(width), nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x
        return self.relu(y)


def resnet(num_classes):
    layers = [nn.Conv2d(3, 4, 3, padding=1), Block(4), Block(4), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(4, num_classes))


def mlp(num_classes, dropout=0.0, frozen=False):
    """Inputs of 6 entries; 7, 5 and `num_classes` after the layers 0, 3 and 5."""
    model = nn.Sequential(
        nn.Linear(6, 7),
        nn.Tanh(),
        nn.Dropout(dropout),
        nn.Linear(7, 5),
        nn.Dropout(dropout),
        nn.Linear(5, num_classes),
    )
    model[0].requires_grad_(not frozen)
    return model


class Awkward(nn.Module):
    """Tied weights, a skip over a stage, a mask written through a view, integers, a value that is only compared,
    and a parameter never used.
    """

    def __init__(self, num_classes):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6)
        self.last.weight = self.first.weight
        self.head, self.unused = nn.Linear(6, num_classes), nn.Parameter(torch.ones(3))
        self.scale = torch.linspace(1, 2, 6)

    def forward(self, x):
        largest, skip = x.argmax(1, keepdim=True), self.first(x)
        mask = x.new_ones(6)
        mask[:2].mul_(0.5)
        left, right = self.middle(skip * mask).chunk(2, 1)
        y = self.last(torch.cat([right, left], 1).tanh()) + skip
        return self.head(y * self.scale * (left.sum(1, keepdim=True) > 0) + y.gather(1, largest))


def awkward(num_classes):
    return Awkward(num_classes)


_in_flight = []


def one_at_a_time(scores, labels):
    """The cross-entropy, for a last stage that must go back through a micro-batch before it takes the next."""
    loss = nn.functional.cross_entropy(scores, labels)
    if loss.requires_grad and not loss.is_meta:
        assert not _in_flight
        _in_flight.append(loss.register_hook(lambda _: _in_flight.clear()))
    return loss


@dataclass(frozen=True)
class Faulty(Aggregator):
    """The mean. In round 2, the stage that has the tensor `of` does as `fault` says."""

    of: str
    fault: str

    def aggregate(self, group, update, layout, echo=None):
        mean = group.mean(update)
        if group.round != 2 or self.of not in layout.names:
            return mean
        if self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        return mean * float("inf")
