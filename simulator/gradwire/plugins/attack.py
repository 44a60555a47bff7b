"""Attacks, which say what faulty workers do."""

from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor

from gradwire.comm.collectives import PerWorker
from gradwire.comm.group import Group
from gradwire.config.options import Count, Plugin
from gradwire.data.examples import Batch
from gradwire.errors import ConfigError
from gradwire.plugins.common import AnySettings, Footprint


@dataclass(frozen=True)
class Attack(Plugin):
    """What faulty workers do. They are the first `workers` of the population."""

    kinds: ClassVar[tuple[str, ...]] = ("attack",)

    workers: Count = field(default=1, kw_only=True)

    def is_faulty(self, worker: int) -> bool:
        """Return whether this worker attacks."""
        return worker < self.workers

    def poison(self, batch: Batch, classes: int | None) -> Batch:
        """Return the batch that a faulty worker trains on in place of `batch`."""
        return batch

    def corrupt(self, group: Group, update: PerWorker[Tensor]) -> PerWorker[Tensor]:
        """Return the update that each worker, honest or faulty, passes to the aggregator."""
        return update

    def footprint(self) -> Footprint:
        """Return the memory that the attack needs per worker."""
        return Footprint()

    def check_with(self, settings: AnySettings) -> None:
        """Raise `ConfigError` if this does not fit the run's other settings."""
        if self.workers >= settings.workers:
            raise ConfigError(
                f"is {self.workers}, which leaves none of the {settings.workers} honest.", "workers"
            )
