"""A setting changes only when someone changes it."""

from dataclasses import dataclass
from typing import ClassVar

import pytest
import torch

from gradwire import Algorithm, ConfigError, Count, Fraction, Positive, Settings
from gradwire_algorithms import SGD, FedAvg, Sign
from gradwire_experiments import Config, load_config
from quadratics import TWO, path, simulate


@dataclass(frozen=True)
class Both(Sign):
    k: Count = 1
    ratio: Fraction = 1.0
    clip: Positive | None = 1.0


@dataclass(frozen=True)
class Either(Both):
    rival_keys: ClassVar = (("k", "ratio"),)


@dataclass(frozen=True)
class Local(Algorithm):
    local_steps: Count = 3

    def round(self, sim):
        group = sim.sample()
        sim.model.weights.sub_(sim.aggregate(group, sim.local_updates(group, 0.5)))


class NoDefaultRate(torch.optim.SGD):
    def __init__(self, parameters, lr):
        super().__init__(parameters, lr)


@pytest.mark.parametrize(
    ("table", "override", "expected"),
    [
        (
            {"name": "sgd", "lr": 0.02, "worker_momentum": 0.5},
            "algorithm.name=fedavg",
            {"name": "fedavg", "lr": 0.02},
        ),
        ({"lr": 0.02, "worker_momentum": 0.5}, "algorithm=fedavg", {"name": "fedavg", "lr": 0.02}),
        ({"name": "sgd", "lr": 0.02}, "algorithm={name=fedavg}", {"name": "fedavg"}),
        (
            {"name": "fedavg", "server_schedule": {"name": "cosine", "warmup": 3, "final": 0.5}},
            "algorithm.server_schedule.name=step",
            {"name": "fedavg", "server_schedule": {"name": "step", "warmup": 3}},
        ),
        (
            {"optimizer": {"name": "adam", "betas": [0.5, 0.6], "amsgrad": True}},
            "algorithm.optimizer=nadam",
            {"optimizer": {"name": "nadam", "betas": [0.5, 0.6]}},
        ),
        (FedAvg(lr=0.02), "algorithm.name=fedavgm", {"name": "fedavgm", "lr": 0.02}),
        ({"name": "resnet20", "norm": "group"}, "model.name=resnet18", {"name": "resnet18", "norm": "group"}),
        ({"name": "resnet20", "norm": "group"}, "model.name=logreg", {"name": "logreg"}),
        (
            {"head": {"name": "mlp", "hidden": [3], "replaces": "fc"}},
            "model.head=linear",
            {"head": {"name": "linear", "replaces": "fc"}},
        ),
        (
            {"name": "synthetic", "examples": 9, "noise": 2, "subset": 5},
            "data.name=tokens",
            {"name": "tokens", "examples": 9, "subset": 5},
        ),
        (
            {"name": "topk", "k": 5, "per_layer": True, "feedback": "ef"},
            "aggregator.name=global_topk",
            {"name": "global_topk", "k": 5, "feedback": "ef"},
        ),
    ],
)
def test_another_name_keeps_each_key_that_its_plugin_also_has(table, override, expected):
    key = override.partition("=")[0].partition(".")[0]
    assert load_config({key: table}, [override]) == Config.build({key: expected})


def test_a_kept_key_that_the_new_plugin_refuses_says_where_it_came_from():
    with pytest.raises(
        ConfigError, match=r"algorithm\.momentum: .*kept when the name changed.*algorithm=\{name"
    ):
        load_config("digits", ["algorithm.name=diloco"])


@pytest.mark.parametrize(("plugin", "k"), [("Both", 5), ("Either", 1)])
def test_only_a_plugin_that_says_so_has_rival_keys(plugin, k):
    config = load_config({"aggregator": {"name": f"{__name__}:{plugin}", "k": 5}}, ["aggregator.ratio=0.5"])
    assert (config.aggregator.k, config.aggregator.ratio) == (k, 0.5)


def test_a_key_that_was_unset_does_not_come_back_as_its_default():
    assert Config.build(Config(aggregator=Both(clip=None)).table()).aggregator.clip is None


def test_a_plugins_own_local_steps_are_its_batches_in_a_round():
    # Each step halves the distance to 8.
    assert path(simulate([[(1, 8)]], algorithm=Local()), 1) == [7]


@pytest.mark.parametrize(
    ("table", "rates"),
    [
        ({}, (0.1, 1)),
        ({"optimizer": "adamw"}, (0.001, 1)),
        ({"optimizer": "adamw", "lr": 0.1}, (0.1, 1)),
        ({"optimizer": "rmsprop", "server_optimizer": "adam"}, (0.01, 0.001)),
        ({"name": "fedadam"}, (0.1, 0.01)),
        ({"name": "diloco"}, (0.0004, 0.7)),
    ],
)
def test_a_rate_that_is_not_given_is_the_optimizers_own(table, rates):
    algorithm = Settings(algorithm={"name": "fedavg"} | table).algorithm
    assert (algorithm.lr, algorithm.server_lr) == rates


def test_an_optimizer_without_a_default_rate_needs_one():
    assert SGD(optimizer="adamw").lr == 0.001
    with pytest.raises(ConfigError, match=r"algorithm\.lr: is missing"):
        Settings(algorithm={"optimizer": f"{__name__}:NoDefaultRate"})


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"algorithm": {"schedule": {"warmup": 5}}}, "algorithm.schedule"),
        ({"algorithm": {"name": "fedavg", "server_schedule": {"warmup": 5}}}, "algorithm.server_schedule"),
        ({"aggregator": {"name": "dgc", "warmup": 5}}, "aggregator"),
    ],
)
def test_a_warm_up_that_outlasts_the_run_gives_a_warning(settings, key, recwarn):
    simulate(TWO, rounds=5, **settings)
    assert not recwarn
    simulate(TWO, rounds=4, **settings)
    assert f"{key}.warmup: lasts 5 rounds, and the run only 4" in str(recwarn.pop().message)


def test_so_does_one_that_outlasts_its_schedule():
    with pytest.warns(UserWarning, match="lasts 5 rounds, and the schedule only 3"):
        simulate(TWO, rounds=9, algorithm={"schedule": {"warmup": 5, "length": 3}})


@pytest.mark.parametrize(
    ("table", "optimizer", "lr"),
    [({"lr": 0.1}, "adamw", 0.1), ({"optimizer": "adamw"}, "sgd", 0.1), ({}, "adamw", 0.001)],
)
def test_a_loaded_config_remembers_whether_its_rate_was_stated(table, optimizer, lr):
    assert (
        load_config(load_config({"algorithm": table}), [f"algorithm.optimizer={optimizer}"]).algorithm.lr
        == lr
    )


class Undecorated(Sign):
    scale: Positive = 1.0


def test_a_plugin_that_forgets_to_be_a_dataclass_is_told():
    with pytest.raises(ConfigError, match="Undecorated has options, so it needs @dataclass"):
        Settings(aggregator=f"{__name__}:Undecorated")
