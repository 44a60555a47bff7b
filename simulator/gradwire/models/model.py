"""The `[model]` table."""

import copy
import typing
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

from torch import nn

from gradwire import registry
from gradwire.data.functions import absolute, keyed_globals, load_function, match_arguments, parameters
from gradwire.errors import ConfigError, suggest
from gradwire.models.zoo import MODELS
from gradwire.options import Options, convert


@dataclass(frozen=True)
class Model(Options):
    """A built-in model or "file.py:function", and the arguments for it."""

    rest: ClassVar[str | None] = "arguments"

    name: str = "cnn"
    sync_batchnorm: bool = field(default=False, kw_only=True)
    arguments: dict[str, Any] = field(default_factory=dict, hash=False)

    @classmethod
    def build(cls, value: Any) -> Self:
        return super().build({"name": value} if isinstance(value, str) else value)

    def check(self) -> None:
        name = absolute(self.name) if registry.is_reference(self.name) else registry.match(self.name, MODELS)
        if name is None:
            raise ConfigError(f'there is no model "{self.name}". {suggest(self.name, MODELS)}', "name")
        object.__setattr__(self, "name", name)
        arguments = match_arguments(
            self._function(),
            self.arguments,
            name=name,
            supplied=("input_shape", "num_classes"),
            other_keys={option.name for option in fields(self)} - {"arguments"},
        )
        if name in MODELS:
            hints = typing.get_type_hints(MODELS[name], include_extras=True)
            arguments = {key: convert(key, hints[key], value) for key, value in arguments.items()}
        object.__setattr__(self, "arguments", arguments)

    def create(self, input_shape: tuple[int, ...], classes: int | None, seed: int) -> nn.Module:
        """A new model on the CPU, whose weights depend on `seed` alone."""
        function = self._function()
        declared = parameters(function)
        known: dict[str, Any] = {"input_shape": tuple(input_shape), "num_classes": classes}
        arguments = {key: value for key, value in known.items() if key in declared and value is not None}
        arguments |= self.arguments
        if "num_classes" not in arguments and (self.name in MODELS or declared.get("num_classes")):
            raise ConfigError(
                "is missing: the data has float targets, so say how many outputs the model has. "
                "If the targets are class labels, store them as integers.",
                "model.num_classes",
            )
        if self.name in MODELS:
            if classes and arguments["num_classes"] < classes:
                problem = f"is {arguments['num_classes']}, but the data has {classes} classes. Leave it out."
                raise ConfigError(problem, "model.num_classes")
            if arguments["input_shape"] != known["input_shape"]:
                problem = f"is {arguments['input_shape']}, but the data's is {input_shape}. Leave it out."
                raise ConfigError(problem, "model.input_shape")
        with keyed_globals(seed, "model"):
            model = function(**copy.deepcopy(arguments))
        if not isinstance(model, nn.Module):
            raise ConfigError(
                f'"{self.name}" must return an nn.Module, not {type(model).__name__}.', "model.name"
            )
        if self.sync_batchnorm:
            from gradwire.sync_batchnorm import synchronised

            return synchronised(model)
        return model

    def _function(self) -> Callable[..., Any]:
        return MODELS.get(self.name) or load_function(self.name)
