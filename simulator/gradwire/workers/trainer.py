"""The workers' training: their gradients and local steps."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradwire.comm.collectives import PerWorker
from gradwire.comm.group import Group, Local
from gradwire.comm.host import Host
from gradwire.data import Shards
from gradwire.errors import Diverged
from gradwire.plugins.optimizer import Optimizer, PlainSGD
from gradwire.rounds.settings import Settings
from gradwire.task import sync_batchnorm
from gradwire.task.dispatcher import Dispatcher
from gradwire.task.fast.perceptron import Perceptron, is_hooked
from gradwire.timer import add_passes, now
from gradwire.workers.batches import Batches, Spans
from gradwire.workers.buffer_mean import BufferMean
from gradwire.workers.together import Outcome, Together

# (worker, its weights, the batch's gradient): changes the gradient in place before a local step.
Correction = Callable[[int, Tensor, Tensor], object]

# The compiled steps pay for their loading with this many workers a round, and hold all of one's batches at once.
_FEWEST_WORKERS, _MOST_EXAMPLES = 16, 4096


class Trainer:
    """Lends the one model to each worker in turn. Between workers, the model is the server's."""

    def __init__(self, dispatcher: Dispatcher, shards: Shards, settings: Settings, host: Host) -> None:
        self._dispatcher, self._settings, self._host = dispatcher, settings, host
        self.batches = Batches(dispatcher, shards, settings, host)
        self._model, self._timer = dispatcher.flat, dispatcher.timer
        self._server_version = -1  # of the model's weights, when they last equalled `_server`
        self._buffers: BufferMean | None = None
        self._plain = PlainSGD()
        many = settings.cohort_size >= _FEWEST_WORKERS and settings.algorithm.sends == "steps"
        self._perceptron = dispatcher.perceptron(settings.batch_size) if many else None
        most = settings.workers_at_once
        self._together = Together(dispatcher, self.batches, host, most) if most > 1 else None
        self._sync = dispatcher.sync_batchnorm
        if self._sync:
            sync_batchnorm.check_settings(settings)
            self._sync.on_sum = self._count_statistics
        self._personal: Local[list[Tensor]] | None = None
        if settings.personal:
            self._initial = self._model.read_personal()
            self._personal = Local(host, "personal", lambda: [vector.clone() for vector in self._initial])
            host.stateful = True

    def begin_round(self) -> None:
        """Drop what an earlier round has left, even if an exception ended it."""
        self._buffers = None
        self.batches.begin_round()

    def open(self, group: Group, count: int | None, same_batches: bool) -> Spans:
        """Workers are about to train on `count` batches, or on their stretch. Every process calls this."""
        self._server_version = -1  # the version misses changes made through the module's parameters
        if self._perceptron and is_hooked(self._model.module):
            self._perceptron = None
        if self._together:
            self._together.expect(self._host.place(dict.fromkeys(group.ids, 1)))
        if self._model.buffers and not self._buffers:
            self._buffers = BufferMean(self._model.buffers, self._host)
        with self._host.ledger.simulating():
            return self.batches.reserve(group.ids, count, same_batches)

    def close(self, skipped: bool) -> None:
        """The round is over: average the workers' buffers."""
        buffers, self._buffers = self._buffers, None
        if buffers and not skipped:
            buffers.finish()

    def gradients(self, group: Group, at: PerWorker[Tensor | None], same_batch: bool) -> PerWorker[Tensor]:
        """Each worker's gradient, at its own weights or else at the model's."""
        spans = self.open(group, 1, same_batch)

        def gradient(worker: int) -> Tensor:
            if self._sync:
                self._sync.weight = group.weight(worker)
            return self._gradient(worker, group.weight(worker), at(worker), spans)

        if not self._sync:
            return gradient
        # All at once and now, since a plugin might ask for only some of them.
        sync_batchnorm.check_processes(len(group.ids), self._host.transport.size)
        return group.run(gradient)

    def _gradient(self, worker: int, weight: int, at: Tensor | None, spans: Spans) -> Tensor:
        """The gradient of the worker's one batch."""
        if self._together and at is None:
            return self._adopt(worker, weight, self._together.take(worker, spans, None), charged=False)
        with self._lent(worker, weight, at, moves=False, charged=False):
            for batch in self.batches.draw(worker, spans[worker]):
                self._log(worker, len(batch[1]), self._dispatcher.batch_loss_with_gradients(batch)[2])
        return self._finite(worker, self._model.gradient)

    def local_update(
        self,
        worker: int,
        weight: int,
        at: Tensor | None,
        *,
        spans: Spans,
        lr: float,
        optimizer: Optimizer | None,
        state: dict[str, Any],
        correction: Correction | None,
        charged: bool,
    ) -> Tensor:
        """The worker's weights before some steps, minus its weights after them."""
        model, trainable, optimizer = self._model, self._model.trainable, optimizer or self._plain
        fused = optimizer == self._plain and not correction
        span = spans[worker]
        if fused and self._together and at is None and span:
            return self._adopt(worker, weight, self._together.take(worker, spans, lr), charged)
        if fused and self._perceptron and self._is_ordinary(worker, at, len(span)):
            return self._compiled_update(
                self._perceptron, worker, model.weights if at is None else at, span, lr
            )
        with self._lent(worker, weight, at, moves=True, charged=charged):
            for batch in self.batches.draw(worker, span):
                if fused:
                    self._log(worker, len(batch[1]), self._dispatcher.batch_step(batch, lr)[1])
                    continue
                self._log(worker, len(batch[1]), self._dispatcher.batch_loss_with_gradients(batch)[2])
                with self._timer("batch.step"):
                    if correction:
                        correction(worker, model.weights, model.gradient)
                    optimizer.step(trainable.weights, trainable.gradient, lr, state, trainable.layout)
            with self._timer("batch.step"):
                torch.sub(self._server if at is None else at, model.weights, out=self._update)
        return self._finite(worker, self._update)

    @contextmanager
    def personalised(self, worker: int) -> Iterator[None]:
        """The model with a worker's own tensors, which it keeps afterwards."""
        if self._personal is None:
            yield
            return
        try:
            with self._timer("simulate"):
                self._model.write_personal(self._personal[worker])
            yield
            with self._timer("simulate"):
                self._personal[worker] = self._model.read_personal()
        finally:
            with self._timer("simulate"):
                self._model.write_personal(self._initial)

    @cached_property
    def _server(self) -> Tensor:
        """The server's weights, while a worker's are in the model. Synchronous training never needs this."""
        return self._model.layout.zeros()

    @cached_property
    def _update(self) -> Tensor:
        return self._model.layout.zeros()

    @contextmanager
    def _lent(
        self, worker: int, weight: int, at: Tensor | None, moves: bool, charged: bool
    ) -> Iterator[None]:
        weights, moves = self._model.weights, moves or at is not None
        if moves and weights._version != self._server_version:
            with self._timer("simulate"):
                self._server.copy_(weights)
        try:
            if at is not None:
                with self._timer("simulate"):
                    weights.copy_(at)
            with self.personalised(worker):
                yield
            if self._buffers:
                with self._timer("simulate"):
                    self._buffers.add(worker, weight, charged)
        finally:
            with self._timer("simulate"):
                if moves:
                    self._server_version = weights.copy_(self._server)._version
                if self._buffers:
                    self._model.buffers.write(self._buffers.start)

    def _adopt(self, worker: int, weight: int, outcome: Outcome, charged: bool) -> Tensor:
        """Take what was computed ahead as the worker's own work."""
        with self._lent(worker, weight, None, moves=False, charged=charged), self._timer("simulate"):
            if outcome.buffers:
                torch._foreach_copy_([own for own, _ in outcome.buffers], [new for _, new in outcome.buffers])
            for examples, metrics in outcome.metrics:
                self._log(worker, examples, metrics)
        return self._finite(worker, outcome.vector)

    def _is_ordinary(self, worker: int, at: Tensor | None, steps: int) -> bool:
        """Whether the compiled steps, which check no index, may run. A poisoned batch can hold anything."""
        attack = self._settings.attack
        return (
            0 < steps * self._settings.batch_size <= _MOST_EXAMPLES
            and (at is None or (at.shape, at.dtype) == (self._update.shape, self._update.dtype))
            and not (attack and attack.is_faulty(worker))
        )

    def _compiled_update(
        self, perceptron: Perceptron, worker: int, start: Tensor, span: range, lr: float
    ) -> Tensor:
        """`local_update` in one call, on the same batches."""
        parts, timer = list(self.batches.indices(worker, span)), self._timer
        sizes = list(map(len, parts))
        self.batches.charge(worker, sizes)
        with timer("batch.data"):
            inputs, labels = self.batches.joined(worker, span, parts)
        begun = now()
        sums = perceptron.train(start, self._update, inputs, labels, sizes, lr)
        add_passes(timer, now() - begun)
        with timer("simulate"):
            names = (self._dispatcher.loss_name, "top1_accuracy", "top5_accuracy")
            self._log(worker, len(labels), {n: s / len(labels) for n, s in zip(names, sums, strict=True)})
        return self._finite(worker, self._update)

    def _count_statistics(self, nbytes: int) -> None:
        if (worker := self._host.worker) is not None:
            self._host.ledger.interject("sync_batchnorm", worker, nbytes)

    def _log(self, worker: int, examples: int, metrics: dict[str, float]) -> None:
        if not math.isfinite(metrics[self._dispatcher.loss_name]):
            raise Diverged(self._host.round, worker)
        for name, value in metrics.items():
            self._host.ledger.log(worker, name, value, examples)

    def _finite(self, worker: int, update: Tensor) -> Tensor:
        with self._timer("simulate"):
            if not is_finite(update):
                raise Diverged(self._host.round, worker)
        return update


def is_finite(vector: Tensor) -> bool:
    """Whether every entry is finite. The sum tells at a fraction of the cost, unless it overflows."""
    return math.isfinite(vector.sum()) or bool(vector.isfinite().all())
