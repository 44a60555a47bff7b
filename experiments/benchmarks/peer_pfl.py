"""FedAvg among 1,000 clients with pfl-research, in its fastest settings. `peers.py` starts one for each core.

It needs pfl and torch, and not gradwire. Usage: NPZ MODEL COHORT ROUNDS SEED. Rank 0 prints JSON.
"""

import json
import os
import sys
import time
from typing import Any

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn

CLIENTS = 1000
DEVICE = os.environ.get("PFL_PYTORCH_DEVICE", "cpu")


class Network(nn.Sequential):
    """gradwire's `cnn` or `logreg`, with the two methods that pfl calls."""

    def __init__(self, name: str) -> None:
        features = [
            nn.Conv2d(3, 32, 3),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Dropout(0.25),
        ]
        head = [nn.Linear(12544, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10)]
        super().__init__(
            *([*features, nn.Flatten(), *head] if name == "cnn" else [nn.Flatten(), nn.Linear(3072, 10)])
        )
        for weight in (parameter for parameter in self.parameters() if parameter.dim() > 1):
            nn.init.xavier_uniform_(weight)
            weight.data = (
                weight.contiguous(memory_format=torch.channels_last) if weight.dim() == 4 else weight.data
            )

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self(images), labels)

    def metrics(self, images: Tensor, labels: Tensor) -> dict[str, Any]:
        """pfl evaluates every client in its first round. This makes that free."""
        return {"examples": Weighted(len(labels), 1)}


class Marks(TrainingProcessCallback):  # type: ignore[misc]
    """The time at which training begins, and at which each round ends."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_begin(self, **_: Any) -> Any:
        self.times.append(time.time())
        return Metrics()

    def after_central_iteration(self, *_: Any, **__: Any) -> Any:
        return False, self.on_train_begin()


def read(path: str, split: str) -> tuple[Tensor, Tensor]:
    """Normalised images, channels last in memory, and their labels."""
    with np.load(path) as file:
        pixels, labels = (torch.from_numpy(file[f"{axis}_{split}"]).to(DEVICE) for axis in "xy")
    mean, deviation = 255 * torch.tensor([[0.4914, 0.4822, 0.4465], [0.247, 0.243, 0.261]], device=DEVICE)
    return pixels.float().sub_(mean).div_(deviation).permute(0, 3, 1, 2), labels.long()


def main(path: str, name: str, cohort: int, rounds: int, seed: int) -> None:
    rank = int(os.environ.get("PFL_WORKER_RANK", 0))
    np.random.seed(seed)
    torch.manual_seed(seed)
    network, marks, (images, labels) = Network(name).to(DEVICE), Marks(), read(path, "train")
    torch.manual_seed(1000 * seed + rank + 1)  # for dropout
    shards = list(zip(images.chunk(CLIENTS), labels.chunk(CLIENTS), strict=True))
    clients = FederatedDataset(
        lambda n: Dataset(shards[n], user_id=str(n)), get_user_sampler("random", range(CLIENTS))
    )
    FederatedAveraging().run(
        NNAlgorithmParams(
            rounds, evaluation_frequency=rounds + 1, train_cohort_size=cohort, val_cohort_size=0
        ),
        SimulatedBackend(clients, None),
        PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), lr=1.0)),
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=0.1, local_batch_size=10),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[marks],
        send_metrics_to_platform=False,
    )
    if rank == 0:
        facts: dict[str, Any] = {"marks": marks.times}
        if rounds >= 50:
            images, labels = read(path, "test")
            with torch.no_grad():
                guesses = torch.cat([network.eval()(part).argmax(1) for part in images.split(100)])
            facts["accuracy"] = float((guesses == labels).float().mean())
        print(json.dumps(facts), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]), int(sys.argv[5]))
    os._exit(0)  # with pfl's gloo threads alive, Python's own shutdown aborts now and then
