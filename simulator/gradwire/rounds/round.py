"""What an algorithm sees of a simulation."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gradwire.comm import wire
from gradwire.comm.collectives import PerWorker, SkipRound
from gradwire.comm.group import Group
from gradwire.plugins.optimizer import Optimizer
from gradwire.rounds.participation import turnout
from gradwire.rounds.server import Server
from gradwire.task.flat import FlatModel
from gradwire.workers.stepper import Correction, LocalSteps, Turns


class Round:
    """The argument of `Algorithm.round`: it gives workers, their training, and the aggregator's mean.

    Every process must make the same calls.
    """

    def __init__(self, server: Server) -> None:
        self._server = server
        self.settings, self.aggregator = server.settings, server.settings.aggregator
        self.dispatcher = server.stepper.dispatcher

    @property
    def round(self) -> int:
        """The current round, from 1. Between rounds, the number that are done."""
        return self._server.host.round

    @property
    def rounds(self) -> int:
        """The run's length."""
        return self._server.rounds

    @property
    def horizon(self) -> int:
        """The length of a generation, and of a schedule that states none."""
        return self._server.horizon

    @property
    def model(self) -> FlatModel:
        """The shared model: its `weights` as one vector, their `layout`, and the `module` that changes with them."""
        return self._server.model

    @property
    def state(self) -> dict[str, Any]:
        """The server's state: tensors and plain values, checkpointed."""
        return self._server.group.state

    @property
    def sent_weights(self) -> Tensor:
        """The weights that this round's workers got: the model's, unless the downlink compresses them."""
        received = self._server.notes.received
        return self.model.weights if received is None else received

    def rng(self, purpose: str) -> torch.Generator:
        """The server's random stream for this round and purpose, from its start."""
        return self._server.group.rng(purpose)

    def log(self, name: str, value: float | Tensor) -> None:
        """Add a column to the round's row."""
        self._server.group.log(name, value)

    def sample(self, weighted: bool = False) -> Group:
        """This round's workers, weighted equally or by their examples. If none reports, the round is skipped."""
        with self._server.host.ledger.simulating():
            invited, reported, seconds = turnout(self.settings, self.round, self.planned_seconds)
        self._server.invite(invited)
        return self.group(reported, weighted, seconds)

    def group(self, workers: Iterable[int], weighted: bool = False, seconds: float | None = None) -> Group:
        """Workers of the algorithm's own choice. `seconds` is how long it planned to wait for them, if it did."""
        ids, server, settings = sorted(set(workers)), self._server, self.settings
        server.stepper.place(ids)
        server.invite(ids)
        server.notes.cohort.update(ids)
        server.notes.decided_seconds = seconds
        server.in_step = server.in_step and len(ids) == settings.workers and seconds is None
        if not ids and not settings.private:  # noise must be added even to nothing
            raise SkipRound
        with server.host.ledger.simulating():
            batches = server.stepper.batches
            return Group(
                server.host,
                weights={worker: batches.shards.size(worker) if weighted else 1 for worker in ids},
                costs={worker: batches.work(worker)[1] for worker in ids},
                population_weight=server.total_examples if weighted else settings.workers,
                population_size=settings.workers,
                expected_size=settings.cohort_size,
            )

    def planned_seconds(self, worker: int) -> float:
        """How long a worker that starts now takes to download, train and upload. It depends on no measurement."""
        server = self._server
        server.stepper.check_planning()
        return server.clock.planned_seconds(
            self.round, worker, *server.stepper.batches.work(worker), *server.traffic
        )

    def local_steps(self, worker: int) -> int:
        """The batches that a worker trains on in a round: what the algorithm's `batches_per_round` says."""
        return self._server.stepper.batches.in_stretch(worker)

    def gradients(
        self, group: Group, at: PerWorker[Tensor] | None = None, *, same_batch: bool = False
    ) -> PerWorker[Tensor]:
        """Each worker's gradient on its next batch: at the model's weights, or at its own.

        With `same_batch` it is on the batch of the round's last call, with the same augmentation and dropout.
        """
        return self._server.stepper.gradients(self._turns(group, at, 1, same_batch))

    def local_updates(
        self,
        group: Group,
        lr: float,
        *,
        optimizer: Optimizer | None = None,
        state: PerWorker[dict[str, Any]] | None = None,
        correction: Correction | None = None,
        at: PerWorker[Tensor] | None = None,
        same_batch: bool = False,
    ) -> PerWorker[Tensor]:
        """Each worker's starting weights, minus its weights after `local_steps(worker)` steps.

        The optimizer is plain SGD unless given, and starts afresh unless `state` keeps its state.
        With `same_batch`, the steps start on the batch that the round's last call started on.
        """
        server, charged = self._server, not self.settings.algorithm.decentralised
        turns = self._turns(group, at, None, same_batch)
        if charged and self.model.buffers:
            server.announce(
                "broadcast", "buffers", server.notes.invited, wire.nbytes(self.model.buffers.read())
            )
        return server.stepper.local_updates(turns, LocalSteps(lr, optimizer, state, correction, charged))

    def aggregate(self, group: Group, update: PerWorker[Tensor]) -> Tensor:
        """The run's aggregator's estimate of the mean update, with any attack, diagnostics and downlink."""
        return self._server.aggregate(group, update)

    def _turns(
        self, group: Group, at: PerWorker[Tensor] | None, count: int | None, same_batch: bool
    ) -> Turns:
        def start(worker: int) -> Tensor | None:
            # None stands for the model's weights, which cannot be held: they move as the worker trains.
            weights = at(worker) if at else self._server.notes.received
            return None if weights is None or weights.is_set_to(self.model.weights) else weights

        stepper = self._server.stepper
        stepper.lender.expect_workers()
        with stepper.host.ledger.simulating():
            return Turns(group, stepper.batches.reserve(group.ids, count, same_batch), start)
