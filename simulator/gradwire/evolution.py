"""The `[evolution]` table: training in generations, with the model changed between them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from gradwire.accounting import Rows
from gradwire.options import Count, Plugin

if TYPE_CHECKING:
    from gradwire.settings import Settings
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

    @abstractmethod
    def begin(self, sim: "Simulation") -> None:
        """Change the model before the first round of each generation but the first."""

    @abstractmethod
    def end(self, sim: "Simulation") -> Rows:
        """The rows to log after a generation's last round."""

    def products(self, sim: "Simulation") -> dict[str, object]:
        """What to save beside the finished model, by file name."""
        return {}
