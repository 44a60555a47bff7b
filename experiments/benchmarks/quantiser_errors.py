"""The error of the compression study's rules without feedback, beside their closed forms, on real gradients.

python experiments/benchmarks/quantiser_errors.py MODEL.pt    (of a run of that study)
"""

import sys
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from gradwire import Aggregator
from gradwire.data import Source
from gradwire.models.resnet import resnet8
from gradwire.testing import Rig

WORKERS, BATCH, ROUNDS, KEPT = 8, 32, 50, 0.1


def rounding_variance(g: Tensor, step: Tensor) -> Tensor:
    """Of each entry of the workers' mean, if each rounds at random to a multiple of `step`."""
    part = (g.abs() / step).frac()
    return (part * (1 - part) * step**2).sum(0) / len(g) ** 2


def closed_forms(g: Tensor, kept: Tensor) -> list[Tensor]:
    """The expected squared error of each rule. `kept` is a draw of the entries that Rand-K sends."""
    largest = g.abs().max()
    fine = g.abs().amax(0) * 63 <= 3 * largest
    return [
        rounding_variance(g, largest / 7).sum(),
        rounding_variance(g, largest / torch.where(fine, 63, 3)).sum(),
        rounding_variance(g[:, kept], g[:, kept].abs().max() / 15).sum() + g.mean(0)[~kept].square().sum(),
    ]


def main(path: str) -> None:
    torch.manual_seed(0)
    model, train = resnet8(), Source.build("cifar10").load().train
    model.load_state_dict(torch.load(path))
    rules = [
        Aggregator.build({"name": "maxnorm_qsgd", "bits": 3}),
        Aggregator.build({"name": "multiscale_qsgd", "bits": [2, 6]}),
        Aggregator.build({"name": "global_randk", "ratio": KEPT}),
    ]

    def gradient() -> Tensor:
        images, labels = train.batch(torch.randint(len(train), (BATCH,)).numpy())
        parts = torch.autograd.grad(cross_entropy(model(images), labels), list(model.parameters()))
        return torch.cat([part.flatten() for part in parts])

    rig, rows = Rig(), []
    for _ in range(ROUNDS):
        g = torch.stack([gradient() for _ in range(WORKERS)])
        errors = [(rig.aggregate(rule, list(g)) - g.mean(0)).square().sum() for rule in rules]
        expected = closed_forms(g.double(), torch.rand(g.shape[1]) < KEPT)
        rows.append([float(error / g.mean(0).square().sum()) for error in (*errors, *expected)])
    means = [fmean(column) for column in zip(*rows, strict=True)]
    print("| Rule | Squared error, over the mean gradient's squared norm | Closed form |\n|---|--:|--:|")
    for rule, measured, closed in zip(rules, means, means[len(rules) :], strict=False):
        print(f"| `{rule.plugin_name()}` | {measured:.3f} | {closed:.3f} |")


if __name__ == "__main__":
    main(sys.argv[1])
