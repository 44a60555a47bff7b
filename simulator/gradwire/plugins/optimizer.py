"""Rules that move a flat vector of weights along a gradient: on the server, or in a worker's local steps."""

import inspect
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor

from gradwire.config import registry
from gradwire.config.options import BelowOne, NonNegative, Plugin, split_name
from gradwire.errors import ConfigError, UnknownOption, suggest
from gradwire.layout import Layout


@dataclass(frozen=True)
class Optimizer(Plugin, ABC):
    """A rule for stepping along a gradient. It is `sgd`, another plugin, or any optimizer of `torch.optim`."""

    kinds: ClassVar[tuple[str, ...]] = ("optimizer",)

    @abstractmethod
    def step(
        self, weights: Tensor, gradient: Tensor, lr: float, state: dict[str, Any], layout: Layout
    ) -> None:
        """Change `weights` in place, and leave `gradient` as it is. `state` starts empty and is kept."""

    def default_lr(self) -> float | None:
        """Return the learning rate to use if none is given, or None to let the algorithm choose."""
        return None

    @classmethod
    def build(cls, value: Any) -> Self:
        if isinstance(value, cls):
            return value
        name, arguments = split_name(value)
        if not torch_class(name):
            return super().build(value)
        return cast(Self, TorchOptimizer(registry.match(name, _torch_optimizers()) or name, arguments))

    def given(self, **options: Any) -> Self:
        """Return the optimizer with those of `options` that are set, such as an algorithm's `momentum`."""
        table = self.table()
        for key, value in options.items():
            if value and table.get(key) not in (None, 0, value):
                raise ConfigError(f"is {value} here, but {table[key]} in the optimizer's own table.", key)
        options = {key: value for key, value in options.items() if value}
        try:
            return cast(Self, Optimizer.build(table | options)) if options else self
        except UnknownOption as error:
            if error.key not in options:
                raise
            off = "false" if options[error.key] is True else "0"
            raise UnknownOption(f"{table['name']} has no such option. Set it to {off}.", error.key) from None


@dataclass(frozen=True)
class PlainSGD(Optimizer):
    """`torch.optim.SGD`, on the whole vector at once."""

    momentum: BelowOne = 0.0
    dampening: BelowOne = 0.0
    nesterov: bool = False
    weight_decay: NonNegative = 0.0

    def check(self) -> None:
        if self.nesterov and (self.dampening or not self.momentum):
            raise ConfigError("needs a momentum above 0, and no dampening.", "nesterov")

    def step(
        self, weights: Tensor, gradient: Tensor, lr: float, state: dict[str, Any], layout: Layout
    ) -> None:
        if self.weight_decay:
            gradient = gradient.add(weights, alpha=self.weight_decay)
        if self.momentum:
            if "velocity" in state:
                state["velocity"].mul_(self.momentum).add_(gradient, alpha=1 - self.dampening)
            else:
                state["velocity"] = gradient.clone()
            gradient = (
                gradient.add(state["velocity"], alpha=self.momentum) if self.nesterov else state["velocity"]
            )
        weights.add_(gradient, alpha=-lr)


@dataclass(frozen=True)
class TorchOptimizer(Optimizer):
    """A `torch.optim.Optimizer`, by name or as `file.py:Class`, with its own arguments."""

    rest: ClassVar[str | None] = "arguments"

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)

    def check(self) -> None:
        signature = inspect.signature(self._class()).parameters
        accepted = set(list(signature)[1:]) - {"lr"}
        for key in self.arguments:
            if key == "lr":
                raise ConfigError("is not set here: the algorithm sets the learning rate.", key)
            if key not in accepted and not any(p.kind is p.VAR_KEYWORD for p in signature.values()):
                raise UnknownOption(f"{self.name} has no such option. {suggest(key, accepted)}", key)
        layout = Layout(("trial",), ((2, 2),))
        try:
            self.step(layout.zeros(), layout.zeros(), 0.1, {}, layout)
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            raise ConfigError(
                f"{self.name} cannot step with these options and a given gradient: {error}"
            ) from None

    def step(
        self, weights: Tensor, gradient: Tensor, lr: float, state: dict[str, Any], layout: Layout
    ) -> None:
        # Built anew around `state` for each step, so that there is no object to checkpoint.
        tensors = layout.split(weights)
        arguments = {
            key: tuple(item) if isinstance(item, list) else item for key, item in self.arguments.items()
        }
        optimizer = self._class()(tensors, lr=lr, **arguments)
        for name, tensor, part in zip(layout.names, tensors, layout.split(gradient.clone()), strict=True):
            tensor.grad = part
            optimizer.state[tensor] = state.setdefault(name, optimizer.state[tensor])
        optimizer.step()

    def default_lr(self) -> float:
        lr = inspect.signature(self._class()).parameters.get("lr")
        if lr is None or not isinstance(lr.default, int | float) or lr.default <= 0:
            raise ConfigError(f"is missing, and {self.name} has no default for it.")
        return float(lr.default)

    def table(self) -> dict[str, Any]:
        return super(Plugin, self).table()

    def _class(self) -> Any:
        return (
            registry.load(self.name) if registry.is_reference(self.name) else _torch_optimizers()[self.name]
        )


def torch_class(name: str) -> type | None:
    """Find the `torch.optim.Optimizer` that a name stands for, or None if it stands for a plugin."""
    if registry.is_reference(name):
        found = registry.load(name)
        return found if isinstance(found, type) and issubclass(found, torch.optim.Optimizer) else None
    plugins, classes = registry.installed("optimizer"), _torch_optimizers()
    if registry.match(name, plugins):
        return None
    if known := registry.match(name, classes):
        return classes[known]
    raise ConfigError(f'there is no optimizer "{name}". {suggest(name, {*plugins, *classes})}', "name")


def _torch_optimizers() -> dict[str, type]:
    classes = {name.lower(): item for name, item in vars(torch.optim).items() if isinstance(item, type)}
    return {
        name: item
        for name, item in classes.items()
        if issubclass(item, torch.optim.Optimizer) and name != "optimizer"
    }
