"""The federated study's FedAvg and SCAFFOLD as a plain PyTorch loop, with random draws of its own.

python experiments/benchmarks/plain_federated.py fedavg|scaffold LR [--stop ROUND] [--seed N]

It takes only the images and the model's layers from gradwire. SCAFFOLD is the paper's Algorithm 1, option II.
"""

import argparse
import math
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from gradwire.data import Source
from gradwire.models.small import cnn

WORKERS, COHORT, ROUNDS, STEPS, BATCH, ALPHA = 100, 10, 120, 10, 25, 0.1


def partition(labels: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Each class is shared out in Dirichlet proportions. Drawn again if a worker gets nothing."""
    owners = np.zeros(len(labels), np.int64)
    while len(np.unique(owners)) < WORKERS:
        for label in np.unique(labels):
            rows = labels == label
            owners[rows] = rng.choice(WORKERS, rows.sum(), p=rng.dirichlet([ALPHA] * WORKERS))
    return [np.flatnonzero(owners == worker) for worker in range(WORKERS)]


def batches(rows: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    while True:
        yield from np.split(rng.permutation(rows), range(BATCH, len(rows), BATCH))


def main(scaffold: bool, lr: float, stop: int, seed: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    rng, data = np.random.default_rng(seed), Source.build({"name": "cifar10", "augment": False}).load()
    streams = [batches(rows, rng) for rows in partition(np.asarray(data.train.labels)[:45_000], rng)]
    model = cnn()
    y = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    torch.nn.utils.vector_to_parameters(y, model.parameters())  # they become views of y
    x, c, controls = y.clone(), torch.zeros_like(y), dict[int, Tensor]()

    for number in range(1, stop + 1):
        moved, control_change = torch.zeros_like(x), torch.zeros_like(x)
        model.train()
        for worker in rng.choice(WORKERS, COHORT, replace=False).tolist():
            own = controls.get(worker, torch.zeros_like(x))
            correction = c - own
            y.copy_(x)
            for rows in islice(streams[worker], STEPS):
                images, labels = data.train.batch(rows)
                parts = torch.autograd.grad(cross_entropy(model(images), labels), list(model.parameters()))
                y -= lr * (torch.cat([part.flatten() for part in parts]) + correction)
            moved += y - x
            if scaffold:
                controls[worker] = own - c + (x - y) / (STEPS * lr)
                control_change += controls[worker] - own
        x += (1 + math.cos(math.pi * (number - 1) / ROUNDS)) / 2 * moved / COHORT
        c += control_change / WORKERS
        if not x.isfinite().all():
            print(f"diverged in round {number}")
            return
        if number % 15 == 0:
            y.copy_(x)
            with torch.no_grad():
                tests = (data.test.batch(rows) for rows in np.split(np.arange(len(data.test)), 100))
                right = sum(int((model.eval()(images).argmax(1) == labels).sum()) for images, labels in tests)
            print(f"round {number}: test accuracy {right / len(data.test):.1%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("algorithm", choices=["fedavg", "scaffold"])
    parser.add_argument("lr", type=float)
    parser.add_argument("--stop", type=int, default=ROUNDS, help="after this round")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    main(options.algorithm == "scaffold", options.lr, options.stop, options.seed)
