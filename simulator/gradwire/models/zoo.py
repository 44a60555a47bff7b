"""The models that have a name."""

from collections.abc import Callable, Mapping

from torch import nn

from gradwire.models.resnet import resnet18, resnet20, resnet50
from gradwire.models.small import cnn, logreg
from gradwire.models.vgg import vgg16

# Each takes `input_shape` and `num_classes`. Its other arguments are config keys, checked by their annotations.
MODELS: Mapping[str, Callable[..., nn.Module]] = {
    "cnn": cnn,
    "logreg": logreg,
    "resnet18": resnet18,
    "resnet20": resnet20,
    "resnet50": resnet50,
    "vgg16": vgg16,
}
