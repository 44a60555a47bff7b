"""The user's own torch Datasets, from `file.py:function`."""

import random

import numpy as np
import pytest
import torch

from gradwire import ConfigError, DataError, Settings, Simulation
from gradwire.data import Arrays, Source
from gradwire.models.pretrained.freezing import freeze
from gradwire_experiments import load_config

FILE = """
import random
import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, TensorDataset, random_split

X, Y = torch.arange(12.0)[:, None], torch.arange(12) % 3

def plain(scale=1):
    return TensorDataset(X * scale, Y), TensorDataset(X[:4], Y[:4])

def from_file(path):
    return plain(float(path.read_text()))

def regression():
    return (TensorDataset(X, X / 4),) * 2

class Noisy(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, row):
        return torch.tensor([row, random.random(), np.random.rand(), torch.rand(())]), row % 3

def noisy():
    return random_split(Noisy(), [8, 4])

class Jittered(Noisy):
    def __init__(self, library):
        self.draw = {"torch": lambda: torch.rand(()), "numpy": np.random.rand, "random": random.random}[library]

    def __getitem__(self, row):
        return torch.full((1, 4, 4), 1 + float(self.draw())), row % 3

def jittered(library):
    return Jittered(library), Jittered(library)

class Listed(list):
    pass

def stale_targets():
    pairs = Listed(zip(X, Y))
    pairs.targets = [0] * 12
    return pairs, pairs

class Stream(IterableDataset):
    def __iter__(self):
        yield X[0], 0

def faulty(fault):
    pairs = Listed(zip(X, Y))
    pairs.classes = ["a", "b", "c"]
    pairs[5] = {
        "nan": (X[5] * torch.nan, 0),
        "shape": (X[:2], 0),
        "bytes": (X[5].byte(), 0),
        "label": (X[5], 3),
        "text": (X[5], "cat"),
        "triple": (X[5], 0, 0),
    }.get(fault, pairs[5])
    return {"one": pairs, "stream": (Stream(), pairs), "empty": ([], pairs)}.get(fault, (pairs, pairs))
"""


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    file = tmp_path_factory.mktemp("my data") / "own_data.py"
    file.write_text(FILE)
    return lambda function, **keys: Source.build({"name": f"{file}:{function}", **keys}).load()


def test_the_function_gets_the_other_keys_and_its_examples_come_back(load, tmp_path):
    (tmp_path / "scale").write_text("2")
    for data in (load("plain", scale=2), load("from_file", path=tmp_path / "scale")):
        inputs, labels = data.train.batch(np.array([7, 2]))
        assert (inputs.tolist(), labels.tolist()) == ([[14], [4]], [1, 2])
        assert (len(data.train), len(data.test), data.classes, data.input_shape) == (12, 4, 3, (1,))


def test_subsets_keep_inputs_with_their_targets(load):
    data = load("regression", validation=4, subset=5)
    inputs, targets = data.train.batch(np.arange(5))
    assert data.classes is None and targets.equal(inputs / 4)
    assert not set(inputs.flatten().tolist()) & set(data.validation.batch(np.arange(4))[0].flatten().tolist())


def test_a_list_of_targets_that_the_examples_contradict_is_ignored(load):
    assert load("stale_targets").train.labels.tolist() == [0, 1, 2] * 4


def test_a_datasets_own_randomness_is_keyed_and_leaves_the_callers_alone(load):
    def batch(seed):
        return load("noisy").train.batch(np.arange(8), np.random.default_rng(seed))[0]

    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def seed_all():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)

    seed_all()
    untouched = draws()
    seed_all()
    first = batch(1)
    assert draws() == untouched
    assert first.equal(batch(1))
    assert first[:, 0].equal(batch(2)[:, 0]) and (first != batch(2))[:, 1:].all()
    test = load("noisy").test
    assert test.batch(np.arange(4))[0][3].equal(test.batch(np.array([3]))[0][0])


@pytest.mark.parametrize(
    ("library", "size", "frozen"), [("torch", 4, False), ("numpy", 2, False), ("random", 4, True)]
)
def test_a_datasets_random_transforms_are_drawn_anew_in_each_epoch(load, library, size, frozen):
    model, seen = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(size**2, 3)), []
    if frozen:
        freeze(model, "1")
    data = load("jittered", library=library, image_size=size)
    sim = Simulation(model, data, Settings(workers=1, batch_size=12, device="cpu"))
    model[1].register_forward_pre_hook(lambda _, x: seen.extend(x[0].amin(1).tolist()))
    for _ in range(3):
        sim.step()
    assert len(set(seen)) == 3 * 12 and min(seen) >= 1  # and none is padded
    assert not load("plain").train.augments


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nan", "NaN or an infinity in example 5"),
        ("shape", r"shape \(2, 1\) in example 5"),
        ("bytes", "uint8 tensor as its input in example 5.*ToTensor"),
        ("label", "label 3 in example 5"),
        ("text", "must hold numbers"),
        ("triple", "example 5 is a tuple of 3"),
        ("one", "must return two Datasets"),
        ("stream", "a length and indices"),
        ("empty", "training set is empty"),
    ],
)
def test_a_faulty_dataset_is_named(load, fault, message):
    with pytest.raises(DataError, match=r"own_data\.py:faulty.*" + message):
        load("faulty", fault=fault).train.batch(np.arange(12))


@pytest.mark.parametrize(
    ("function", "keys", "message"),
    [
        ("plain", {"scael": 2}, 'Did you mean "scale"'),
        ("plian", {}, 'Did you mean "plain"'),
        ("faulty", {}, "fault: is missing"),
        ("X", {}, "must be a function"),
    ],
)
def test_wrong_keys_are_refused(load, function, keys, message):
    with pytest.raises(ConfigError, match=message):
        load(function, **keys)


def test_an_argument_that_is_a_path_is_relative_to_the_config_file(tmp_path):
    (tmp_path / "mine.py").write_text("from pathlib import Path\ndef load(images: Path, title): ...")
    (tmp_path / "run.toml").write_text('data = { name = "mine.py:load", images = "a", title = "b" }')
    assert load_config(tmp_path / "run.toml").data.arguments == {"images": tmp_path / "a", "title": "b"}


PLUGINS = """
import numpy as np
from gradwire.data import Arrays, Data, Partition, Shards, Source

class Five(Source):
    def read(self):
        split = Arrays(np.eye(5, dtype=np.float32), np.array([0, 1, 1, 0, 1]))
        return Data(split, split, 2, (5,))

class ByLabel(Partition):
    def split(self, data, workers, rng):
        return Shards.from_owners(data.train.labels, workers)
"""


def test_a_data_set_and_a_partition_need_only_the_public_names(tmp_path):
    (file := tmp_path / "mine.py").write_text(PLUGINS)
    source = Source.build({"name": f"{file}:Five", "partition": f"{file}:ByLabel"})
    sim = Simulation("logreg", source.load(), Settings(workers=2), partition=source.partition)
    assert [sim.stepper.batches.shards[worker].tolist() for worker in (0, 1)] == [[0, 3], [1, 2, 4]]
    assert sim.step()["train"]["examples"] == [5]
    with pytest.raises(DataError, match="5 inputs, but 4 labels"):
        Arrays(np.eye(5), np.arange(4))
