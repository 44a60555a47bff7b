"""Which of a model's tensors stay on each worker."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from gradwire.errors import ConfigError, suggest

_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def personal_names(module: nn.Module, patterns: Sequence[str]) -> set[str]:
    """The parameters and buffers that the patterns select.

    `norm` is every normalisation layer (FedBN), and `head` the last layer that has parameters (FedPer).
    Anything else is the name of a layer or a tensor, in which `*` stands for any text.
    """
    layers = dict(module.named_modules())
    names = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
    aliases = {
        "norm": [name for name, layer in layers.items() if isinstance(layer, _NORMS)],
        "head": [name for name, layer in layers.items() if list(layer.parameters(recurse=False))][-1:],
    }
    chosen: set[str] = set()
    for pattern in patterns:
        places = [pattern] if pattern in layers else aliases.get(pattern.lower(), [pattern])
        found = {
            n for n in names for p in places if fnmatchcase(n, p) or fnmatchcase(n, f"{p}.*" if p else "*")
        }
        if not found:
            choices = [name for name in layers if name and "." not in name] + [
                k for k, v in aliases.items() if v
            ]
            raise ConfigError(
                f'"{pattern}" matches nothing in the model. {suggest(pattern, choices)}', "personal"
            )
        chosen |= found
    return chosen
