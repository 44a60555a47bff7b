"""The built-in models, and the user's own."""

import pytest
import torch
from torch import nn

from gradwire import ConfigError
from gradwire.models import Model

CIFAR = (3, 32, 32)
SIZES = {
    "resnet18": 11_173_962,
    "resnet50": 23_520_842,
    "vgg16": 14_728_266,
    "resnet8": 464 + 4_672 + 13_952 + 55_552 + 650,  # the stem, three blocks and the head
    "resnet20": 269_722,
    "cnn": 1_626_442,
    "logreg": 30_730,
}


def create(table, shape=CIFAR, classes=10, seed=0):
    return Model.build(table).create(shape, classes, seed)


@pytest.mark.parametrize("name", SIZES)
def test_models_have_their_published_sizes_and_every_parameter_gets_a_gradient(name):
    model = create(name)
    assert sum(parameter.numel() for parameter in model.parameters()) == SIZES[name]
    logits = model(torch.randn(2, *CIFAR, generator=torch.Generator().manual_seed(0)))
    assert logits.shape == (2, 10)
    logits.square().sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_resnets_are_torchvisions_but_for_the_stem(name):
    import torchvision

    with torch.device("meta"):
        theirs = getattr(torchvision.models, name)(num_classes=10)
        theirs.conv1, theirs.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    ours = create(name)
    theirs.load_state_dict(ours.state_dict(), assign=True)
    x = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("name", ["resnet20", "vgg16", "cnn"])
def test_with_groupnorm_examples_do_not_affect_each_other(name):
    model = create({"name": name, "norm": "group"}, (1, 32, 36), classes=7)
    assert not list(model.buffers())
    assert any(isinstance(layer, nn.GroupNorm) for layer in model.modules())
    x = torch.randn(2, 1, 32, 36, generator=torch.Generator().manual_seed(0))
    model.train(name != "cnn")  # its dropout would differ
    with torch.no_grad():
        torch.testing.assert_close(model(x)[:1], model(x[:1]), atol=1e-4, rtol=1e-4)
        assert model(x).shape == (2, 7)


def test_the_seed_alone_decides_the_weights():
    def weights(seed):
        return nn.utils.parameters_to_vector(create("ResNet-20", seed=seed).parameters())

    state = torch.get_rng_state()
    first = weights(1)
    assert torch.get_rng_state().equal(state)
    torch.rand(1)
    assert first.equal(weights(1)) and not first.equal(weights(2))


def test_the_cnn_has_xavier_weights():
    dense = next(layer for layer in create("cnn") if isinstance(layer, nn.Linear))
    assert dense.weight.abs().max().item() == pytest.approx((6 / (12_544 + 128)) ** 0.5, rel=1e-4)


def test_a_users_function_gets_the_keys_and_what_it_asks_about_the_data(tmp_path):
    file = tmp_path / "own_model.py"
    file.write_text(
        "from torch import nn\n"
        "def net(input_shape, num_classes, bias=True): return nn.Linear(input_shape[0], num_classes, bias)\n"
        "def forgetful(): nn.Linear(1, 1)\n"
    )
    model = create({"name": f"{file}:net", "bias": False}, (5,), classes=3)
    assert [parameter.shape for parameter in model.parameters()] == [(3, 5)]
    with pytest.raises(ConfigError, match=r"must return an nn\.Module, not NoneType"):
        create(f"{file}:forgetful")


@pytest.mark.parametrize(
    ("table", "shape", "classes", "message"),
    [
        ("resnte20", CIFAR, 10, 'Did you mean "resnet20"'),
        ({"name": "resnet20", "nrom": "group"}, CIFAR, 10, 'Did you mean "norm"'),
        ({"name": "resnet20", "norm": "layer"}, CIFAR, 10, "norm: cannot be 'layer'"),
        ({"name": "cnn", "num_classes": 5}, CIFAR, 10, "the data has 10 classes"),
        ("cnn", (32, 32, 3), 10, "channels seem to come last"),
        ("cnn", (28, 28), 10, "add a channel axis"),
        ("vgg16", (1, 28, 28), 10, "at least 32×32"),
        ("logreg", (4,), None, "num_classes: is missing"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(table, shape, classes, message):
    with pytest.raises(ConfigError, match=message):
        create(table, shape, classes)
