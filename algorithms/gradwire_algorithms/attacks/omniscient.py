"""What the attacks share that see every honest update of the round."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gradwire import Attack, Footprint, Group, PerWorker

HonestMean = Callable[[Callable[[Tensor], Tensor]], Tensor]  # f -> the plain mean of f(honest update)


@dataclass(frozen=True)
class Omniscient(Attack, ABC):
    """The faulty workers all send one vector. In a round with no honest worker, they send their own updates."""

    def footprint(self) -> Footprint:
        return Footprint(held=1)

    def corrupt(self, group: Group, update: PerWorker[Tensor]) -> PerWorker[Tensor]:
        faulty = sum(map(self.is_faulty, group.ids))
        honest = len(group.ids) - faulty
        if not (faulty and honest):
            return update
        held = group.run(update)

        def mean(f: Callable[[Tensor], Tensor]) -> Tensor:
            terms = group.unmetered().sum(
                lambda w: torch.zeros_like(held(w)) if self.is_faulty(w) else f(held(w))
            )
            return terms / honest

        forged = self.forge(mean, honest, faulty)
        return lambda worker: forged if self.is_faulty(worker) else held(worker)

    @abstractmethod
    def forge(self, mean: HonestMean, honest: int, faulty: int) -> Tensor:
        """Return the vector that the faulty workers send, given the numbers of honest and faulty ones."""
