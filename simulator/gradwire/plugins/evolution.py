"""The `[evolution]` table: training in generations, with the model changed between them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from torch import Generator, Tensor, nn

from gradwire.config.options import Count
from gradwire.layout import Layout
from gradwire.plugins.common import AnySimulation
from gradwire.plugins.hook import Hook
from gradwire.randomness import Key, torch_rng
from gradwire.storage.table import Rows
from gradwire.timing.flops import profile_model


@dataclass(frozen=True, kw_only=True)
class Evolution(Hook, ABC):
    """Each generation lasts the run's `rounds` or `epochs`. Every process makes these calls."""

    kinds: ClassVar[tuple[str, ...]] = ("evolution",)

    generations: Count = 3

    def check_model(self, sim: AnySimulation) -> None:
        """Raise `ConfigError` if this does not fit the model. It is called before anything is written."""

    def attach(self, sim: AnySimulation) -> None:
        sim.server.rounds = sim.horizon * self.generations
        self.check_model(sim)

    def before_round(self, sim: AnySimulation) -> None:
        """Open each generation but the first. Of all that the server and the workers hold, only the model stays."""
        if sim.round and sim.round % sim.horizon == 0:
            sim.host.forget_plugin_state()
            self.evolve(sim)

    def after_round(self, sim: AnySimulation, rows: Rows) -> None:
        if sim.round % sim.horizon == 0:
            rows |= self.end(sim)

    @abstractmethod
    def evolve(self, sim: AnySimulation) -> None:
        """Change the model between two generations."""

    @abstractmethod
    def end(self, sim: AnySimulation) -> Rows:
        """The rows to log after a generation's last round."""

    @staticmethod
    def rng(sim: AnySimulation, *key: Key) -> Generator:
        """A stream on the CPU for the run's seed and this key. Unlike `sim.rng`, it is the same in every round."""
        return torch_rng(sim.settings.seed, "evolution", *key)

    @staticmethod
    def inputs(sim: AnySimulation) -> Tensor:
        """A small batch that the model takes."""
        inputs: Tensor = sim.dispatcher.sample_inputs().to(sim.dispatcher.device)
        return inputs

    @classmethod
    def measure(cls, sim: AnySimulation, model: nn.Module) -> dict[str, float]:
        """Any model's loss and metrics on the run's data, its `parameters`, and the `flops` of one example."""
        data, row = sim.dispatcher.data, dict[str, float]()
        for prefix, examples in data.held_out().items():
            row |= {prefix + name: value for name, value in sim.dispatcher.evaluate(examples, model).items()}
        layout = Layout.of(model.named_parameters())
        flops = profile_model(model, layout, cls.inputs(sim)).forward_flops
        return row | {"parameters": layout.size, "flops": flops}
