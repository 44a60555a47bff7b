"""Which examples a worker trains on in a round.

A worker's epochs are laid end to end, and each round takes the next stretch of `batches_per_round` batches. A round
that asks for more takes further stretches. The batches follow from the seed, the worker and the number of stretches
so far, so no worker has a position to checkpoint.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gradwire.comm.host import Host
from gradwire.data import Shards
from gradwire.data.examples import Array, Batch
from gradwire.data.resident import Arrays
from gradwire.randomness import numpy_rng
from gradwire.settings.settings import Settings
from gradwire.task.dispatcher import Dispatcher

Spans = Mapping[int, range]  # each worker's batches, counted from its first of the round


class Batches:
    """The workers' batches in the current round."""

    def __init__(self, dispatcher: Dispatcher, shards: Shards, settings: Settings, host: Host) -> None:
        self._dispatcher, self.shards, self._settings, self._host = dispatcher, shards, settings, host
        self._extra_stretches = 0  # that the rounds so far have taken beyond one each
        self.took_parts = False  # whether some round has done other than take its stretch whole, in one call
        self.begin_round()

    def state_dict(self) -> dict[str, int]:
        """For a checkpoint."""
        return {"extra_stretches": self._extra_stretches}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave."""
        self._extra_stretches = state.get("extra_stretches", 0)

    def in_epoch(self, worker: int) -> int:
        """The batches in one pass over a worker's examples. The last may be smaller."""
        return -(-self.shards.size(worker) // self._settings.batch_size)

    def in_stretch(self, worker: int) -> int:
        """The batches that the algorithm says a worker takes in a round."""
        return self._settings.algorithm.batches_per_round(self.in_epoch(worker))

    def work(self, worker: int) -> tuple[int, int]:
        """A worker's batches in a round, and about how many examples are in them."""
        steps = self.in_stretch(worker)
        return steps, steps * self.shards.size(worker) // self.in_epoch(worker)

    def begin_round(self) -> None:
        """No worker has had a batch of this round yet."""
        self._last: dict[int, range] = {}
        self._stretches = self._host.round - 1 + self._extra_stretches  # before this round
        self._extra_now = 0

    def reserve(self, workers: Iterable[int], count: int | None, same: bool) -> Spans:
        """Each worker's next `count` batches, or a stretch of them. Every process calls this.

        With `same`, they start where the worker's last ones of this round did.
        """
        spans, extra = {}, self._extra_now
        for worker in workers:
            stretch, last = self.in_stretch(worker), self._last.get(worker, range(0))
            start = last.start if same else last.stop
            spans[worker] = span = range(start, start + (count or stretch))
            if span != range(stretch):
                self.took_parts = True
                extra = max(extra, (span.stop - 1) // max(stretch, 1))
        self._extra_stretches += extra - self._extra_now
        self._last, self._extra_now = self._last | spans, extra
        return spans

    def draw(self, worker: int, span: range) -> Iterator[Batch]:
        """The running worker's batches, timed and counted, with its dropout keyed."""
        with self._host.timer("simulate"):
            self.key_dropout(worker, span)
            rng = self._augmenting(worker, span)
        for indices in self.indices(worker, span):
            self.charge(worker, [len(indices)])
            with self._host.timer("batch.data"):
                batch = self._fetch(worker, indices, rng)
            yield batch

    def indices(self, worker: int, span: range) -> Iterator[Array]:
        """The examples of each batch."""
        size, first = self._settings.batch_size, self._stretches * self.in_stretch(worker)
        order, per_epoch = None, self.in_epoch(worker)
        for place in span:
            epoch, index = divmod(first + place, per_epoch)
            if order is None or not index:
                with self._host.timer("simulate"):  # a real worker shuffles once an epoch, not once a round
                    rng = numpy_rng(self._settings.seed, "order", worker, epoch)
                    order = rng.permutation(self.shards[worker])
            yield order[index * size : (index + 1) * size]

    def each(self, worker: int, span: range, parts: Sequence[Array]) -> Iterator[Batch]:
        """What `draw` would give, neither timed nor counted. `parts` are the span's `indices`."""
        rng = self._augmenting(worker, span)
        return (self._fetch(worker, part, rng) for part in parts)

    def joined(self, worker: int, span: range, parts: Sequence[Array]) -> Batch:
        """The same, end to end."""
        train, attack = self._dispatcher.data.train, self._settings.attack
        if train.augments or attack or not isinstance(train, Arrays):
            if attack:  # which may draw from the global streams
                self.key_dropout(worker, span)
            inputs, targets = zip(*self.each(worker, span, parts), strict=True)
            return torch.cat(inputs), torch.cat(targets)
        return self._fetch(worker, np.concatenate(parts), None)

    def charge(self, worker: int, sizes: Sequence[int]) -> None:
        """Count batches as the running worker's."""
        self._host.expect(worker, "a batch")
        for size in sizes:
            self._host.ledger.count_batch(worker, size)

    def key_dropout(self, worker: int, span: range) -> None:
        """Key what the model draws on these batches."""
        self._dispatcher.rekey("dropout", *self._key(worker, span))

    def _augmenting(self, worker: int, span: range) -> np.random.Generator | None:
        augments = self._dispatcher.data.train.augments
        return numpy_rng(self._settings.seed, "augment", *self._key(worker, span)) if augments else None

    def _key(self, worker: int, span: range) -> tuple[int, ...]:
        return (self._host.round, worker, span.start) if span.start else (self._host.round, worker)

    def _fetch(self, worker: int, indices: Array, rng: np.random.Generator | None) -> Batch:
        data, attack = self._dispatcher.data, self._settings.attack
        batch = self._dispatcher.task.batch(data.train, indices, rng)
        return attack.poison(batch, data.classes) if attack and attack.is_faulty(worker) else batch
