"""SyncBatchNorm, with a worker on each rank, beside plain PyTorch on the whole batch."""

import copy
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from gradwire import Algorithm, Dispatcher, Settings, Simulation, Timer
from gradwire.comm.transport import connect
from gradwire.data import Data
from gradwire.data.resident import Arrays

SIZES = (1, 6, 3)  # of the workers' shards; a lone example is no batch to BatchNorm
CHANNELS = (2, 4, 5, 3)


@dataclass(frozen=True)
class Descent(Algorithm):
    weighted: bool = True

    def round(self, sim):
        group = sim.sample(weighted=self.weighted)
        sim.model.weights.sub_(sim.aggregate(group, sim.gradients(group)), alpha=0.1)


class Direct(nn.Module):
    def forward(self, x):
        return torch.batch_norm(x, None, None, None, None, True, 0.1, eps=1e-5, cudnn_enabled=False)


def network():
    torch.manual_seed(0)
    first, second, third, classes = CHANNELS
    return nn.Sequential(
        nn.BatchNorm2d(first),
        nn.Conv2d(first, second, 3),
        nn.BatchNorm2d(second, affine=False, momentum=None),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(second * 4, third),
        nn.BatchNorm1d(third, track_running_stats=False),
        nn.Linear(third, classes),
        Direct(),
    )


def beside_the_whole_batch(weighted, offset=0.0, sync=True, device="cpu", **settings):
    """The largest error in the state after three rounds, and the last round's rows."""
    transport, rng = connect(), np.random.default_rng(0)
    clients = np.repeat(np.arange(transport.size), SIZES[: transport.size] if sync else 4)
    inputs = (rng.normal(size=(len(clients), 2, 4, 4)) + clients[:, None, None, None] + offset).astype("f4")
    labels = rng.integers(3, size=len(clients))
    data = Data(Arrays(inputs, labels), Arrays(inputs, labels), 3, (2, 4, 4), clients=clients)
    model = network()
    whole = copy.deepcopy(model).double()
    task = Dispatcher(device, Timer(), model, data, transport=transport, sync_batchnorm=sync)
    settings = Settings(workers=transport.size, algorithm=Descent(weighted), device=device, **settings)
    sim, optimizer = (
        Simulation(task, data, settings, partition="natural"),
        torch.optim.SGD(whole.parameters(), 0.1),
    )
    shares = torch.tensor(np.ones(len(clients)) if weighted else 1 / np.bincount(clients)[clients])
    for _ in range(3):
        rows = sim.step()
        optimizer.zero_grad()
        losses = F.cross_entropy(whole(torch.tensor(inputs).double()), torch.tensor(labels), reduction="none")
        (losses @ shares / shares.sum()).backward()
        optimizer.step()
    ours, theirs = task.state_dict(), whole.state_dict()
    return max(float(((ours[k] - v).abs() / v.abs().clamp(min=1)).max()) for k, v in theirs.items()), rows


def facts(device="cpu"):
    beside = partial(beside_the_whole_batch, device=device)
    error, rows = beside(weighted=True)
    star = beside(True, aggregator="topk", network={"topology": "star"})[1]
    return {
        "errors": [error, beside(weighted=False)[0]],
        "error_far_from_zero": beside(True, offset=3000.0)[0],
        "error_unsynchronised": beside(True, sync=False)[0],
        "bytes": [rows["train"]["bytes_up"][0], rows["train"]["bytes_down"][0]],
        "bytes_down_on_a_star": star["train"]["bytes_down"][0],
    }


def assert_matches(found, workers):
    assert max(found["errors"]) < 1e-5
    assert found["error_far_from_zero"] < 5e-3  # float32 holds such inputs to 1e-4
    assert found["error_unsynchronised"] > 0.05
    # Forward: a count and two sums a channel, in float64. Backward: two float32 sums, but not for the input.
    statistics = sum(8 * (2 * c + 1) for c in CHANNELS) + sum(4 * 2 * c for c in CHANNELS[1:])
    dense = 4 * sum(parameter.numel() for parameter in network().parameters())
    assert found["bytes"] == [workers * (statistics + dense)] * 2
    assert found["bytes_down_on_a_star"] == workers * (statistics + dense)
