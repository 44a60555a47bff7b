"""KELS's masks and slim networks, against sizes worked out apart and the dense model with its weights masked."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision import models

from gradwire import ConfigError, Layout, resize
from gradwire.models import Model
from gradwire.models.resizing import is_narrower
from gradwire.timing.flops import profile_model
from gradwire_algorithms.evolution.channels import first
from gradwire_algorithms.evolution.slim import Slimming


def k(n, percent=80):
    return -(-n * percent // 100)


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def unsettled(model):
    """In float64, with norms that do something: at their first values they would hide a channel out of place."""
    torch.manual_seed(0)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.weight.data.uniform_(0.5, 1.5), layer.bias.data.normal_(0.1, 0.2)
            layer.running_var.uniform_(0.5, 1.5), layer.running_mean.normal_(0, 0.2)
        elif isinstance(layer, nn.Conv2d):
            bound = (4 / layer.weight[0].numel()) ** 0.5
            layer.weight.data.uniform_(-bound, bound)
            if layer.bias is not None:
                layer.bias.data.normal_(0.1, 0.2)
    return model.double().eval()


@torch.no_grad()
def checked_slim(model, rate=0.8, bias_rate=None, pixels=32):
    """The slim network, once it has given the outputs of the model with nothing but the masks applied."""
    model, x = unsettled(model), torch.randn(2, 3, pixels, pixels, dtype=torch.float64)
    slimming = Slimming(model, x, rate, bias_rate)
    slim, dense = slimming.slim(), model(x)
    for name, mask in slimming.masks().items():
        model.get_parameter(name).mul_(mask)
    masked = model(x)
    error, scale = (slim(x) - masked).abs().max(), masked.abs().max()
    assert error < 1e-13 * scale
    assert min((dense - masked).abs().max(), (masked[0] - masked[1]).abs().max()) > 1e-8 * scale
    return slim


def test_a_count_is_rounded_up_but_not_by_the_error_of_floats():
    for percent in range(1, 101):
        assert [first(n, percent / 100).sum() for n in (1, 20, 100)] == [k(n, percent) for n in (1, 20, 100)]


def test_resnet18_has_the_sizes_of_the_reference():
    model, x = models.resnet18(num_classes=100), torch.zeros(1, 3, 224, 224)
    slims = [Slimming(model, x[..., :32, :32], rate).slim() for rate in (0.8, 0.5)]
    assert [size(each) for each in (model, *slims)] == [11_227_812, 7_218_816, 2_824_580]
    flops = [profile_model(m, Layout.of(m.named_parameters()), x).forward_flops for m in (model, *slims)]
    assert flops == [3_627_225_088, 2_390_245_944, 965_838_848]
    checked_slim(model)


def test_a_slim_vgg_is_the_vgg_of_those_widths():
    with torch.device("meta"):
        model = models.vgg11()
    for n, widths in {0: (512 * 49, 64), 3: (64, 64), 6: (64, 10)}.items():  # 4,096 would take a gigabyte
        model.classifier[n] = nn.Linear(*widths)
    model.features.to_empty(device="cpu")
    slim = checked_slim(model)
    features = models.vgg.make_layers([n if n == "M" else k(n) for n in models.vgg.cfgs["A"]])
    assert repr(slim.features) == repr(features)
    shapes = [layer.weight.shape for layer in slim.classifier[::3]]
    assert shapes == [(k(64), k(512) * 7 * 7), (k(64), k(64)), (10, k(64))]


def test_a_slim_densenet_keeps_the_start_of_each_concatenated_part():
    model = models.densenet121(num_classes=10)
    x = torch.zeros(1, 3, 32, 32)
    half = Slimming(model, x, 0.5).slim().eval()
    assert repr(half) == repr(models.DenseNet(16, (6, 12, 24, 16), 32, num_classes=10))
    with FlopCounterMode(display=False) as counter:
        half(x)
    assert (
        profile_model(half, Layout.of(half.named_parameters()), x).forward_flops == counter.get_total_flops()
    )

    slim = checked_slim(model)
    assert slim.features.transition1.conv.weight.shape[:2] == (k(128), k(64) + 6 * k(32))
    assert slim.classifier.in_features == k(512) + 16 * k(32)


def test_a_slim_googlenet_has_slim_branches_and_auxiliary_heads():
    slim = checked_slim(models.googlenet(num_classes=10, init_weights=False))
    inception = type(slim.inception3b)
    widths = (k(64) + k(128) + k(32) + k(32), *map(k, (128, 128, 192, 32, 96, 64)))  # the paper's table 1
    assert repr(slim.inception3b) == repr(inception(*widths))
    assert slim.fc.in_features == 2 * k(384) + 2 * k(128)
    assert (slim.aux1.fc1.weight.shape, slim.aux1.fc2.out_features) == ((k(1024), 16 * k(128)), 10)


@pytest.mark.parametrize("name", ["cnn", "squeezenet1_1", "mobilenet_v3_small"])
def test_other_models_slim_too(name):
    """A flattened image; a convolution as the classifier; depthwise convolutions and gates."""
    model = Model(name).create((3, 32, 32), 10, seed=0)
    assert size(checked_slim(model, 0.55, bias_rate=0.3)) < 0.35 * size(model)


@pytest.mark.parametrize("rate", [0.1, 0.3, 0.5, 0.8])
def test_resnet20s_padded_shortcuts_slim_and_load_without_code(rate):
    model = unsettled(Model("resnet20").create((3, 8, 8), 10, seed=0))
    x = torch.randn(2, 3, 8, 8, dtype=torch.float64)
    slimming, file = Slimming(model, x, rate), io.BytesIO()
    torch.save(slimming.slim().state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    fresh = Model("resnet20").create((3, 8, 8), 10, seed=1).double().eval()
    assert is_narrower(fresh, state) and not is_narrower(fresh, model.state_dict())
    assert len(file.getvalue()) < 8 * size(resize(fresh, state)) + 50_000

    masked = copy.deepcopy(model)
    for layer in masked.modules():  # every later layer then gets zeros from the channels that are cut
        if isinstance(layer, nn.BatchNorm2d):
            layer.weight.data[k(len(layer.weight), round(100 * rate)) :] = 0
            layer.bias.data[k(len(layer.weight), round(100 * rate)) :] = 0
    for name, mask in slimming.masks().items():
        masked.get_parameter(name).data.mul_(mask)
    torch.testing.assert_close(fresh(x), masked(x), rtol=0, atol=1e-13 * masked(x).abs().max().item())


class Net(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.one, self.two, self.fc, self.between = (
            nn.Conv2d(3, 8, 1),
            nn.Conv2d(3, 4, 1),
            nn.Linear(8, 3),
            between,
        )

    def forward(self, x):
        return self.fc(self.between(self.one(x), self.two(x)).mean((2, 3)))


def around(layer):
    return nn.Sequential(nn.Conv2d(3, 8, 1), layer, nn.Flatten(), nn.Linear(32, 3))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (around(nn.GroupNorm(2, 8)), 'the GroupNorm "1" may mix the channels .* norm = "batch"'),
        (around(nn.Conv2d(8, 8, 1, groups=2)), 'the Conv2d "1" is a grouped'),
        (around(nn.Linear(2, 2)), "more than one vector"),
        (around(nn.Softmax(1)), 'the Softmax "1" may mix'),
        (Net(lambda a, b: a + torch.cat([b, b], 1)), r"add\(\) joins tensors that keep different channels"),
        (Net(lambda a, b: a.flip(1)), r"flip\(\) may mix"),
        (Net(lambda a, b: a.view(2, 8, 2, 2)), "with fewer channels it fails .* spells out a width"),
        (Net(lambda a, b: a / a.size(1)), "outputs differ"),
        (Net(lambda a, b: a if a.sum() > 0 else -a), "cannot trace it"),
    ],
)
def test_a_model_without_a_slim_form_is_refused(model, message):
    with pytest.raises(ConfigError, match=message):
        Slimming(model, torch.ones(2, 3, 2, 2), 0.5).check()
