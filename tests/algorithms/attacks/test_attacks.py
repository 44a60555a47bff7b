"""What each attack sends, against values worked out by hand."""

import numpy as np
import pytest
import torch

import gradwire
from gradwire import Settings, Simulation
from gradwire.data import Data
from gradwire.data.resident import Arrays
from quadratics import simulate


@pytest.mark.parametrize(
    ("attack", "forged"),
    [
        ({"name": "sign_flip", "scale": 2}, -20),
        ({"name": "ipm", "scale": 0.5}, -1.5),
        ({"name": "alie", "z": 1.5}, 3 - 1.5 * np.std([1, 2, 3, 6], ddof=1)),
        ({"name": "alie"}, 3),  # it needs 2 of the 4 honest workers, so z is the normal quantile of a half
    ],
)
def test_what_an_attacker_sends(attack, forged):
    sim = simulate([[(1, -g)] for g in (10, 1, 2, 3, 6)], algorithm={"lr": 1}, attack=attack)
    assert sim.step()["train"]["bytes_up"] == [5 * 4]
    assert -sim.model.weights.item() == pytest.approx((forged + 12) / 5)


def test_alie_takes_the_z_of_its_papers_example():
    alie = gradwire.Attack.build("alie")
    z = -alie.forge(lambda f: (f(torch.tensor(-1.0)) + f(torch.tensor(1.0))) / 2, 26, 24) / (26 / 25) ** 0.5
    assert z == pytest.approx(1.4261, abs=1e-3)  # Φ(z) = (n − m − s) / (n − m), for n = 50, m = 24 and s = 2


def test_label_flipping_changes_the_faulty_workers_labels_alone():
    seen = []
    examples = Arrays(np.ones((2, 1), np.float32), np.array([1, 1]))

    def loss(outputs, labels):
        seen.append(labels.item())
        return outputs.sum()

    Simulation(
        "logreg", Data(examples, examples, 10, (1,)), Settings(workers=2, attack="label_flip"), loss=loss
    ).step()
    assert seen == [8, 1]
