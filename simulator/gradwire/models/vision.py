"""torchvision's classifiers, unmodified. torchvision takes seconds to import, so that waits until one is built."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from gradwire.models.layers import Classes, Shape, colour_image, square_image

FAMILIES = {
    "alexnet": [""],
    "convnext_": ["tiny", "small", "base", "large"],
    "densenet": ["121", "161", "169", "201"],
    "efficientnet_": ["b0", "b1", "b2", "b3", "b4", "b5", "b6", "b7", "v2_s", "v2_m", "v2_l"],
    "googlenet": [""],
    "inception_v3": [""],
    "maxvit_t": [""],
    "mnasnet": ["0_5", "0_75", "1_0", "1_3"],
    "mobilenet_": ["v2", "v3_small", "v3_large"],
    "regnet_x_": ["400mf", "800mf", "1_6gf", "3_2gf", "8gf", "16gf", "32gf"],
    "regnet_y_": ["400mf", "800mf", "1_6gf", "3_2gf", "8gf", "16gf", "32gf", "128gf"],
    "resnet": ["18", "34", "50", "101", "152"],
    "resnext": ["50_32x4d", "101_32x8d", "101_64x4d"],
    "shufflenet_v2_": ["x0_5", "x1_0", "x1_5", "x2_0"],
    "squeezenet": ["1_0", "1_1"],
    "swin_": ["t", "s", "b", "v2_t", "v2_s", "v2_b"],
    "vgg": ["11", "13", "16", "19", "11_bn", "13_bn", "16_bn", "19_bn"],
    "vit_": ["b_16", "b_32", "l_16", "l_32", "h_14"],
    "wide_resnet": ["50_2", "101_2"],
}
NAMES = [family + size for family, sizes in FAMILIES.items() for size in sizes]

# The pixels of the default weights, where they are not 224.
_USUAL_SIZES = {
    **{f"efficientnet_b{n}": size for n, size in enumerate((224, 240, 288, 300, 380, 456, 528, 600))},
    "efficientnet_v2_s": 384,
    "efficientnet_v2_m": 480,
    "efficientnet_v2_l": 480,
    "swin_v2_t": 256,
    "swin_v2_s": 256,
    "swin_v2_b": 256,
    "inception_v3": 299,
    "regnet_y_128gf": 384,
    "vit_h_14": 518,
}
# The smallest image that outlasts a family's pooling.
_SMALLEST = {
    "alexnet": 63,
    "convnext": 32,
    "densenet": 29,
    "googlenet": 15,
    "inception": 75,
    "squeezenet1_0": 21,
    "squeezenet1_1": 17,
    "swin": 4,
    "vgg": 32,
}


def classifier(name: str) -> Callable[..., nn.Module]:
    """The function that builds torchvision's model `name`."""
    size = _USUAL_SIZES.get(name, 224)

    def build(input_shape: Shape = (3, size, size), num_classes: Classes = 1000) -> nn.Module:
        from torchvision.models import get_model

        options = _options(name, input_shape)
        with _ArithmeticOnTheCPU() if name.startswith("regnet") else nullcontext():
            model: nn.Module = get_model(name, num_classes=num_classes, **options)
        return model

    build.__doc__ = f"torchvision's {name}, usually for images of {size} pixels."
    return build


def _options(name: str, shape: Shape) -> dict[str, Any]:
    if name.startswith("vit"):
        return {"image_size": square_image(name, shape, multiple=int(name.rpartition("_")[2]))}
    if name.startswith("maxvit"):
        return {"input_size": (square_image(name, shape, multiple=224),) * 2}
    colour_image(name, shape, next((size for start, size in _SMALLEST.items() if name.startswith(start)), 1))
    # Their auxiliary classifiers would make the output a tuple, which needs a loss of its own.
    return {"aux_logits": False, "init_weights": True} if name in ("googlenet", "inception_v3") else {}


class _ArithmeticOnTheCPU(TorchFunctionMode):
    """RegNet works out its widths with tensors, which would have no values on the meta device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # BatchNorm's counter, `torch.tensor(0)`, belongs with the weights.
        arithmetic = func is torch.arange or (func is torch.tensor and isinstance(args[0], list))
        device = {"device": "cpu"} if arithmetic else {}
        return func(*args, **device | (kwargs or {}))
