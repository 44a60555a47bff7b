"""The key `model.normalisation`, and its default: what the model's weights were trained with."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from gradwire.data import Data
from gradwire.data.normalisation import IMAGENET, Normalisation
from gradwire.errors import ConfigError
from gradwire.models.pretrained import weights

Choice = Literal["data", "imagenet"] | Normalisation

_KEY = "model.normalisation"
_DESCRIPTIONS = ("config.json", "preprocessor_config.json")  # timm's, and transformers'


def normalised(data: Data, choice: Choice | None, source: str | None, torchvision_name: str | None) -> Data:
    """Normalise `data` as `choice` says, or else as the weights in `source` were trained, if that is known."""
    if choice == "data" or not (choice or (source and data.train.normalisation)):
        return data
    if data.train.normalisation is None:
        raise ConfigError("is for 8-bit images, and this data is used as it is. Leave it out.", _KEY)
    wanted = IMAGENET if choice == "imagenet" else choice or trained_with(source or "", torchvision_name)
    if wanted and wanted.fits(data.input_shape[0]):
        return data.map(lambda split: split.normalised(wanted))
    if choice:
        raise ConfigError(f"needs one number, or one for each of the {data.input_shape[0]} channels.", _KEY)
    return data  # weights for other channels are refused when they are loaded


def trained_with(source: str, torchvision_name: str | None) -> Normalisation | None:
    """Read the weights' normalisation from an earlier run's log, or from the description beside them."""
    if source.startswith("torchvision") and torchvision_name is None:
        return IMAGENET  # such weights are refused when they are loaded
    if source.startswith("torchvision"):
        transform = weights.in_torchvision(source, torchvision_name).transforms()
        return Normalisation(transform.mean, transform.std)
    if folder := weights.run_folder(source):
        from gradwire.storage.log import read_log  # slow to import

        logged = read_log(folder, ()).environment.get("normalisation")
        return Normalisation.build(logged) if logged else None
    for file in _descriptions(source):
        # A file of such a name may be anything else.
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, ConfigError):
            table = json.loads(file.read_bytes())
            if table.get("do_normalize") is False:
                return Normalisation((0.0,), (1.0,))
            if "image_mean" in table:
                return Normalisation(table["image_mean"], table["image_std"])
            table = table.get("pretrained_cfg", table)
            return Normalisation(table["mean"], table["std"])
    return None


def _descriptions(source: str) -> Iterator[Path]:
    if os.path.isabs(source):
        yield from (weights.find_file(source).with_name(name) for name in _DESCRIPTIONS)
    elif source.startswith("hf:"):
        for name in _DESCRIPTIONS:
            try:
                file = weights.hub_file(source[3:], name)
            except ConfigError as error:
                weights.from_hub(source[3:])  # a fault of the whole repository is named as that
                problem = f"is missing, and {name} cannot tell it: {error.problem}."
                raise ConfigError(f'{problem} Give "data", "imagenet" or a table.', _KEY) from None
            yield from [file] if file else []
