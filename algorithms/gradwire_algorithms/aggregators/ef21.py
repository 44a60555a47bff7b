"""EF21 (Richtárik et al., 2021), in the form EF21-PP (Fatkhullin et al., 2021) when workers miss rounds.

The result is the weighted mean of every worker's estimate, sampled or not. Estimates start at zero.
"""

from dataclasses import dataclass

from torch import Tensor

from gradwire import Echo, Group, Layout, PerWorker
from gradwire_algorithms.aggregators.feedback import Tracking, contracting


@dataclass(frozen=True)
class EF21(Tracking):
    """Each worker keeps an estimate of its update, and sends a compressed correction to it."""

    def check(self) -> None:
        object.__setattr__(self, "inner", contracting(self.inner))

    def aggregate(
        self, group: Group, update: PerWorker[Tensor], layout: Layout, echo: Echo | None = None
    ) -> Tensor:
        share = group.total_weight() / group.population_weight
        estimate = group.local("estimate", layout.zeros)

        def settle(worker: int, sent: Tensor) -> None:
            estimate[worker].add_(sent)
            if echo:
                echo(worker, estimate[worker])

        correction = self.differences(group, update, estimate.__getitem__, layout, settle)
        return self.mean(group, layout).add_(correction, alpha=share).clone()
