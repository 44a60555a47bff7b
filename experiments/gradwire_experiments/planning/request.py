"""The model and the inputs that `gradwire plan` is asked to profile. This file does not import torch."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Request:
    """A model to profile. What is not given is as the model usually has it."""

    name: str
    keys: dict[str, Any] = field(default_factory=dict)  # of the table [model]
    examples: int = 1
    input_shape: tuple[int, ...] | None = None
    image_size: int | None = None
    sequence_length: int | None = None
    classes: int | None = None
    measure: str | None = None  # the device on which to time it
