"""A worker's local steps in one compiled call, against the plain ones."""

import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gradwire import Settings, Simulation
from gradwire.data import Source
from gradwire.plugins.attack import Attack
from plain_training import assert_near


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class OwnPerceptron(nn.Module):
    def __init__(self):
        super().__init__()
        self.out, self.hidden = nn.Linear(21, 10), nn.Linear(3072, 21, bias=False)

    def forward(self, x):
        return self.out(F.relu(self.hidden(x.reshape(x.size(0), -1))))


class Counting(OwnPerceptron):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return self.out(F.relu(self.hidden(x.flatten(1))))


@pytest.mark.parametrize(
    ("make", "compiled"),
    [
        (lambda: "logreg", True),
        (OwnPerceptron, True),
        (Counting, False),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(3072, 8), nn.Tanh(), nn.Linear(8, 10)), False),
        (lambda: nn.Sequential(nn.Flatten(), nn.ReLU(), nn.Linear(3072, 10)), False),
    ],
)
@pytest.mark.parametrize("augment", [False, True])
def test_compiled_local_steps_are_the_plain_ones(make, compiled, augment):
    data, model = Source.build({"name": "digits", "subset": 200, "augment": augment}).load(), make()
    algorithm = {"name": "fedavg", "lr": 0.003, "local_epochs": 2}
    common = {"workers": 16, "batch_size": 7, "device": "cpu", "algorithm": algorithm}
    ours, plain = (
        Simulation(copy.deepcopy(model), data, Settings(rewrite=rewrite, **common), partition="dirichlet")
        for rewrite in (True, False)
    )
    assert (getattr(ours.stepper, "perceptron", None) is not None) == compiled
    start, (row, expected) = plain.model.weights.clone(), (sim.step()["train"] for sim in (ours, plain))
    assert_near(ours.model.weights - start, plain.model.weights - start, 1e-4)
    for name in ("cross_entropy_loss", "top1_accuracy", "top5_accuracy", "examples", "bytes_up"):
        assert row[name] == pytest.approx(expected[name], rel=1e-5)


class Viewing(OwnPerceptron):
    def forward(self, x):
        return self.out(F.relu(self.hidden(x.view(-1, 3072))))


@dataclass(frozen=True)
class Hiding(Attack):
    def poison(self, batch, classes):
        labels = batch[1].clone()
        labels[1::2] = -100  # which the cross-entropy ignores
        return batch[0] + torch.randn(batch[0].shape), labels


@pytest.mark.parametrize("oddity", ["view", "buffer", "one bias", "attack", "late hook"])
def test_unusual_perceptrons_take_the_plain_steps(oddity):
    data = Source.build({"name": "digits", "subset": 200}).load()
    model = Viewing() if oddity == "view" else OwnPerceptron()
    common = {"workers": 16, "batch_size": 7, "device": "cpu", "algorithm": {"name": "fedavg", "lr": 0.003}}
    if oddity == "buffer":
        model.register_buffer("unused", torch.ones(5))
    if oddity == "one bias":
        model.out.bias = nn.Parameter(torch.zeros(1))
    if oddity == "attack":
        common["attack"] = Hiding(workers=4)
    sims = [
        Simulation(copy.deepcopy(model), data, Settings(rewrite=rewrite, **common))
        for rewrite in (True, False)
    ]
    if oddity == "late hook":
        for sim in sims:
            sim.dispatcher.model.out.register_forward_hook(lambda _, __, y: 2 * y)
    start, (row, expected) = sims[0].model.weights.clone(), (sim.step()["train"] for sim in sims)
    assert_near(*(sim.model.weights - start for sim in sims), 1e-4)
    for name in ("cross_entropy_loss", "bytes_up"):
        assert row[name] == pytest.approx(expected[name], rel=1e-5)
