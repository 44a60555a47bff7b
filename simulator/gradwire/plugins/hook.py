"""Hooks, which act before and after a round or an evaluation."""

from dataclasses import dataclass
from typing import ClassVar

from gradwire.config.options import Plugin
from gradwire.plugins.common import AnySettings, AnySimulation
from gradwire.storage.table import Rows


@dataclass(frozen=True)
class Hook(Plugin):
    """Callbacks around a run's rounds and evaluations. Every process calls them, and must do the same in them.

    A hook keeps what it must remember in `sim.state_of(self)`, which is checkpointed.
    """

    kinds: ClassVar[tuple[str, ...]] = ("hook",)
    reads_model: ClassVar[bool] = True  # if not, it may run in a pipeline, where a process holds one stage
    state_name: ClassVar[str | None] = None  # in a checkpoint. By default, its place among the hooks

    def check_with(self, settings: AnySettings) -> None:
        """Raise `ConfigError` if this does not fit the run's other settings."""

    def attach(self, sim: AnySimulation) -> None:
        """Called once the model exists, before any checkpoint is loaded or anything is written."""

    def before_round(self, sim: AnySimulation) -> None:
        """Called before each round. `sim.round` is the number of rounds that are done."""

    def after_round(self, sim: AnySimulation, rows: Rows) -> None:
        """Called with each round's rows before they are logged. It may add columns and tables to them."""

    def before_evaluation(self, sim: AnySimulation) -> None:
        """Called before each evaluation."""

    def after_evaluation(self, sim: AnySimulation, rows: Rows) -> None:
        """Called with each evaluation's rows before they are logged. It may add columns and tables to them."""

    def products(self, sim: AnySimulation) -> dict[str, object]:
        """Return the objects to save beside the finished model with `torch.save`, by file name."""
        return {}
