"""The `[evolution]` table: training in generations, with the model changed between them."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from torch import Generator, Tensor, nn

from gradwire.config.options import Count, Plugin
from gradwire.data.examples import spread
from gradwire.layout import Layout
from gradwire.randomness import Key, torch_rng
from gradwire.storage.table import Rows
from gradwire.timing.flops import profile_model

if TYPE_CHECKING:
    from gradwire.rounds.settings import Settings
    from gradwire.simulation import Simulation


@dataclass(frozen=True, kw_only=True)
class Evolution(Plugin, ABC):
    """Each generation lasts the run's `rounds` or `epochs`. Every process makes these calls."""

    kinds: ClassVar[tuple[str, ...]] = ("evolution",)

    generations: Count = 3

    def check_with(self, settings: "Settings") -> None:
        """Raise `ConfigError` if this does not fit the run's other settings."""

    def check_model(self, sim: "Simulation") -> None:
        """Raise `ConfigError` if this does not fit the model. It is called before anything is written."""

    def begin(self, sim: "Simulation") -> None:
        """Open each generation but the first. Of all that the server and the workers hold, only the model stays."""
        sim.reset_state()
        self.evolve(sim)

    @abstractmethod
    def evolve(self, sim: "Simulation") -> None:
        """Change the model between two generations."""

    @abstractmethod
    def end(self, sim: "Simulation") -> Rows:
        """The rows to log after a generation's last round."""

    def products(self, sim: "Simulation") -> dict[str, object]:
        """What to save beside the finished model, by file name."""
        return {}

    @staticmethod
    def rng(sim: "Simulation", *key: Key) -> Generator:
        """A stream on the CPU for the run's seed and this key. Unlike `sim.rng`, it is the same in every round."""
        return torch_rng(sim.settings.seed, "evolution", *key)

    @staticmethod
    def inputs(sim: "Simulation") -> Tensor:
        """A small batch that the model takes."""
        train = sim.dispatcher.data.train
        return train.batch(spread(len(train), 2))[0].to(sim.dispatcher.device)

    @classmethod
    def measure(cls, sim: "Simulation", model: nn.Module) -> dict[str, float]:
        """Any model's loss and metrics on the run's data, its `parameters`, and the `flops` of one example."""
        judge, row = copy.copy(sim.dispatcher), dict[str, float]()
        judge.model = model
        for prefix, examples in (("", judge.data.test), ("validation_", judge.data.validation)):
            if examples is not None:
                row |= {prefix + name: value for name, value in judge.evaluate(examples).items()}
        layout = Layout.of(model.named_parameters())
        flops = profile_model(model, layout, cls.inputs(sim)).forward_flops
        return row | {"parameters": layout.size, "flops": flops}
