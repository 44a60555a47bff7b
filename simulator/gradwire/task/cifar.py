"""The dispatcher with its data loaded, for a training loop of the user's own on CIFAR."""

from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from gradwire.data import Source
from gradwire.models import Model
from gradwire.task.dispatcher import Dispatcher
from gradwire.timer import Timer


class CIFAR(Dispatcher):
    """A dispatcher on CIFAR-10, or CIFAR-100 with `classes=100`, from `path` or else the default folder."""

    def __init__(
        self,
        device: torch.device | str,
        timer: Timer,
        model: nn.Module | Model | str | dict[str, Any] = "resnet18",
        seed: int = 0,
        *,
        classes: Literal[10, 100] = 10,
        path: Path | str | None = None,
        augment: bool = True,
        **options: Any,
    ) -> None:
        data = Source.build({"name": f"cifar{classes}", "path": path, "augment": augment}).load()
        super().__init__(device, timer, model, data, seed=seed, **options)
