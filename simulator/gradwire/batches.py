"""Which examples a worker trains on in a round.

They follow from the seed, the round and the worker, so there is no position to checkpoint: a worker's epochs are
laid end to end, and round r takes the r-th stretch of its batches.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from gradwire.data import Shards
from gradwire.data.examples import Array, Batch
from gradwire.data.resident import Arrays
from gradwire.dispatcher import Dispatcher
from gradwire.host import Host
from gradwire.randomness import numpy_rng
from gradwire.settings import Settings


class Batches:
    """The workers' batches in the current round."""

    def __init__(self, dispatcher: Dispatcher, shards: Shards, settings: Settings, host: Host) -> None:
        self._dispatcher, self._shards, self._settings, self._host = dispatcher, shards, settings, host

    def in_epoch(self, worker: int) -> int:
        """The batches in one pass over a worker's examples. The last may be smaller."""
        return -(-self._shards.size(worker) // self._settings.batch_size)

    def draw(self, worker: int, count: int) -> Iterator[Batch]:
        """The running worker's batches, timed and counted, with its dropout keyed."""
        with self._host.timer("simulate"):
            self._dispatcher.rekey("dropout", self._host.round, worker)
            rng = self._augmenting(worker)
        for indices in self.indices(worker, count):
            self.charge(worker, [len(indices)])
            with self._host.timer("batch.data"):
                batch = self._fetch(worker, indices, rng)
            yield batch

    def indices(self, worker: int, count: int) -> Iterator[Array]:
        """The examples of each batch."""
        round, size = self._host.round, self._settings.batch_size
        order, per_epoch = None, self.in_epoch(worker)
        for position in range((round - 1) * count, round * count):
            epoch, index = divmod(position, per_epoch)
            if order is None or not index:
                with self._host.timer("simulate"):  # a real worker shuffles once an epoch, not once a round
                    rng = numpy_rng(self._settings.seed, "order", worker, epoch)
                    order = rng.permutation(self._shards[worker])
            yield order[index * size : (index + 1) * size]

    def each(self, worker: int, parts: Sequence[Array]) -> Iterator[Batch]:
        """What `draw` would give for these indices, neither timed nor counted."""
        rng = self._augmenting(worker)
        return (self._fetch(worker, part, rng) for part in parts)

    def joined(self, worker: int, parts: Sequence[Array]) -> Batch:
        """The same, end to end."""
        train, attack = self._dispatcher.data.train, self._settings.attack
        if train.augments or attack or not isinstance(train, Arrays):
            if attack:  # which may draw from the global streams
                self._dispatcher.rekey("dropout", self._host.round, worker)
            inputs, targets = zip(*self.each(worker, parts), strict=True)
            return torch.cat(inputs), torch.cat(targets)
        return self._fetch(worker, np.concatenate(parts), None)

    def charge(self, worker: int, sizes: Sequence[int]) -> None:
        """Count batches as the running worker's."""
        self._host.expect(worker, "a batch")
        for size in sizes:
            self._host.ledger.count_batch(worker, size)

    def _augmenting(self, worker: int) -> np.random.Generator | None:
        augments = self._dispatcher.data.train.augments
        return numpy_rng(self._settings.seed, "augment", self._host.round, worker) if augments else None

    def _fetch(self, worker: int, indices: Array, rng: np.random.Generator | None) -> Batch:
        data, attack = self._dispatcher.data, self._settings.attack
        batch = data.train.batch(indices, rng)
        return attack.poison(batch, data.classes) if attack and attack.is_faulty(worker) else batch
