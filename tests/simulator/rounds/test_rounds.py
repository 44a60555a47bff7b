"""What a round does when its algorithm asks for more than one thing, or when it is cut short."""

from dataclasses import dataclass
from typing import ClassVar

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gradwire import Algorithm, ConfigError, Dispatcher, Settings, Simulation, Timer
from gradwire.data import Source
from gradwire.rounds.checkpoints import Checkpoints
from plain_training import recorded
from quadratics import path, simulate

DATA = Source.build(
    {"name": "synthetic", "examples": 24, "test_examples": 4, "classes": 3, "shape": [4]}
).load()
SMALL = {"workers": 2, "batch_size": 2}


@dataclass(frozen=True)
class Calls(Algorithm):
    """For each letter: g is a gradient, G one on the same batch, l the local steps and L those on the same batches."""

    calls: str
    local_steps: int = 1
    results: ClassVar[list] = []

    def round(self, sim):
        group, self.results[:] = sim.sample(), []
        for call in self.calls:
            same = call.isupper()
            update = (
                sim.gradients(group, same_batch=same)
                if call in "gG"
                else sim.local_updates(group, 0.1, same_batch=same)
            )
            self.results.append(sim.aggregate(group, update))
        sim.model.weights.sub_(self.results[-1], alpha=0.1)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))


def first_workers_batches(algorithm, rounds):
    _, batches = recorded(network(), DATA, algorithm=algorithm, rounds=rounds, **SMALL)
    return [inputs.tolist() for _, worker, inputs, _ in batches if worker == 0]


@pytest.mark.parametrize(
    ("algorithm", "places"),
    [
        (Calls("gg"), [0, 1, 2, 3, 4, 5]),
        (Calls("gg", local_steps=2), [0, 1, 2, 3, 4, 5]),
        (Calls("gG"), [0, 0, 1, 1, 2, 2]),
        (Calls("gGg"), [0, 0, 1, 2, 2, 3, 4, 4, 5]),
        (Calls("ll", local_steps=2), list(range(12))),
        (Calls("lL", local_steps=2), [0, 1, 0, 1, 2, 3, 2, 3, 4, 5, 4, 5]),
    ],
)
def test_each_call_takes_the_next_batches_unless_it_asks_for_the_same(algorithm, places):
    in_order = first_workers_batches("sgd", 12)
    assert first_workers_batches(algorithm, 3) == [in_order[place] for place in places]


@pytest.mark.parametrize(("calls", "equal"), [("gG", True), ("gg", False)])
@pytest.mark.parametrize("workers_at_once", [1, 2])
def test_the_same_batch_has_the_same_dropout(calls, equal, workers_at_once):
    settings = Settings(algorithm=Calls(calls), device="cpu", workers_at_once=workers_at_once, **SMALL)
    Simulation(network(), DATA, settings).step()
    assert torch.equal(*Calls.results) == equal


def test_a_run_that_takes_several_batches_a_round_resumes_at_the_next(tmp_path):
    unbroken, resumed = (
        Simulation(network(), DATA, Settings(algorithm=Calls("gg"), device="cpu", **SMALL)) for _ in "ab"
    )
    unbroken.step()
    Checkpoints(tmp_path, unbroken.server).save({})
    Checkpoints(tmp_path, resumed.server).load(print)
    assert path(resumed, 2) == path(unbroken, 2)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "fedavg"},
        {"algorithm": "fedavg", "personal": "head"},
        {"algorithm": "gossip"},
        {"algorithm": "sgd"},
    ],
    ids=["local steps", "personal", "own weights", "gradients"],
)
def test_an_exception_in_a_workers_turn_leaves_the_servers_model(settings, error):
    def loss(outputs, labels):
        if (sim.round, sim.host.worker) == (2, 1) and (turns.append(1) or len(turns) == last):
            raise error
        return F.cross_entropy(outputs, labels)

    turns, last = [], 3 if settings["algorithm"] == "fedavg" else 1
    sim = Simulation(network(), DATA, Settings(device="cpu", **SMALL, **settings), loss=loss)
    sim.step()
    before = sim.dispatcher.state_dict()
    with pytest.raises(error):
        sim.step()
    torch.testing.assert_close(sim.model.module.state_dict(), before, rtol=0, atol=0)


def test_dgc_with_nothing_left_out_decays_as_its_authors_optimizer_does():
    """With momentum on the gradient and on the decay apart, and no masking, that is torch's momentum SGD."""
    options, x, expected = {"lr": 0.1, "weight_decay": 0.5}, torch.zeros(1), []
    optimizer = torch.optim.SGD([x], momentum=0.9, **options)
    for _ in range(8):
        x.grad = x - 3
        optimizer.step()
        expected.append(x.item())
    assert path(simulate([[(1, 3)]], algorithm=options, aggregator="dgc"), 8) == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize(
    "loss",
    [
        nn.BCEWithLogitsLoss,
        nn.BCEWithLogitsLoss(),
        nn.HuberLoss,
        lambda x, y: F.binary_cross_entropy_with_logits(x, y),
    ],
)
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_one_of_torchs_losses_that_cannot_take_the_labels_says_why(loss, outputs):
    model = nn.Sequential(nn.Linear(4, outputs), *[nn.Flatten(0)] * (outputs == 1))
    with pytest.raises(
        ConfigError, match=r"loss: cannot take .* targets that are torch\.int64 .*stored as floats"
    ):
        task = Dispatcher("cpu", Timer(), model, DATA, loss=loss)
        task.batch_loss_with_gradients(next(iter(task.train_dataloader(2))))
