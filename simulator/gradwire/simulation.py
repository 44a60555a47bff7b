"""Rounds of training among simulated workers, and what an algorithm may ask for in one."""

import math
from collections.abc import Iterable
from functools import cached_property
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from gradwire.comm import wire
from gradwire.comm.collectives import PerWorker, SkipRound
from gradwire.comm.group import Group
from gradwire.comm.host import Host
from gradwire.comm.transport import Transport
from gradwire.config.options import convert, parts
from gradwire.data import Data, Partition
from gradwire.data.examples import spread
from gradwire.devices import tuned
from gradwire.errors import ConfigError, Diverged
from gradwire.launcher import warn
from gradwire.models import Model
from gradwire.plugins.optimizer import Optimizer
from gradwire.randomness import borrowed_globals, numpy_rng
from gradwire.rounds.accounting import Course, round_rows
from gradwire.rounds.evaluation import Evaluator
from gradwire.rounds.participation import turnout
from gradwire.rounds.probe import Traffic, probe
from gradwire.rounds.server import Server
from gradwire.rounds.settings import DEFAULT_ROUNDS, Settings
from gradwire.storage.table import Rows
from gradwire.storage.worker_state import WorkerState
from gradwire.task.dispatcher import Dispatcher
from gradwire.task.objective import Loss, Metrics
from gradwire.timer import Timer, now
from gradwire.timing.clock import Clock
from gradwire.timing.flops import profile_model
from gradwire.transfer import best
from gradwire.transfer.backbone import Backbone
from gradwire.workers.trainer import Correction, Trainer, is_finite


class Simulation:
    """A model, its data and the workers that share them. Under a launcher, every process makes the same calls.

    The caller drives it with `step` and `evaluate`, and an algorithm asks it for workers and their training.
    The members that docs/python.md lists are public. The others serve the runner.
    """

    def __init__(
        self,
        model: nn.Module | Model | str | dict[str, Any] | Dispatcher,
        data: Data,
        settings: Settings | None = None,
        *,
        partition: Partition | str | dict[str, Any] = "iid",
        loss: Loss | None = None,
        metrics: Metrics | None = None,
        transport: Transport | None = None,
    ) -> None:
        self.settings = settings = settings or Settings()
        self.aggregator = settings.aggregator
        self.timer = model.timer if isinstance(model, Dispatcher) else Timer()
        model = model if isinstance(model, nn.Module | Dispatcher) else convert("model", Model, model)
        data = model.normalised(data) if isinstance(model, Model) else data
        rng = numpy_rng(settings.seed, "partition")
        self.shards = convert("data.partition", Partition, partition).split(data, settings.workers, rng)
        with tuned(torch.device("cpu"), settings.threads):
            self.dispatcher = (
                model
                if isinstance(model, Dispatcher)
                else Dispatcher(
                    settings.device,
                    self.timer,
                    model,
                    data,
                    seed=settings.seed,
                    precision=settings.precision,
                    loss=loss,
                    metrics=metrics,
                    transport=transport,
                    personal=settings.personal,
                    rewrite=settings.rewrite,
                )
            )
        device = self.dispatcher.device
        state = WorkerState(device, settings.state_memory)
        self.host = Host(self.dispatcher.transport, self.timer, state, settings.seed, device)
        self.host.native, self.host.diagnostics = settings.reduce == "native", settings.diagnostics
        self.follow_model()
        self._server = Server(self.host, settings)
        self._total_examples = self.shards.total()
        counts = [self._trainer.batches.in_epoch(int(worker)) for worker in spread(settings.workers, 10_000)]
        self.rounds_per_epoch = settings.algorithm.rounds_per_epoch(-(-sum(counts) // len(counts)), settings)
        by_epochs = settings.epochs and max(math.ceil(round(settings.epochs * self.rounds_per_epoch, 6)), 1)
        # The length of a generation, and of a schedule that states none.
        self.horizon: int = settings.rounds or int(by_epochs or DEFAULT_ROUNDS)
        self.rounds = self.horizon * (settings.evolution.generations if settings.evolution else 1)
        self.in_step = settings.everyone_takes_part  # no worker has missed a round
        for key, part in parts(settings):
            if isinstance(warmup := getattr(part, "warmup", None), int) and warmup > self.horizon:
                span = "a generation" if settings.evolution else "the run"
                warn(
                    f"{key}.warmup: lasts {warmup:,} rounds, and {span} only {self.horizon:,}, so it never ends."
                )

        inputs, _ = self.dispatcher.data.train.batch(spread(len(data.train), 2))
        with tuned(device, settings.threads):
            self.profile = profile_model(self.model.module, self.model.layout, inputs)
            self._backbone = None if isinstance(model, Dispatcher) else Backbone.of(self, model)
        self.profile = self._backbone.profile if self._backbone else self.profile
        self.clock = Clock(settings.network, settings.compute, settings.workers, settings.seed, self.profile)
        if settings.evolution:
            settings.evolution.check_model(self)

    def follow_model(self) -> None:
        """Between rounds, take up the dispatcher's vectors: at the start, and when the trainable set changes."""
        self.model = self.dispatcher.flat
        if self.settings.private and self.model.buffers:
            raise ConfigError(
                "has BatchNorm statistics or other buffers, which are averaged without noise and would void the "
                'privacy guarantee. Use norm = "group" (in a head, "layer"), or keep them on the workers: '
                'personal = "norm".',
                "model",
            )
        self._trainer = Trainer(self.dispatcher, self.shards, self.settings, self.host)
        self._evaluator = Evaluator(self.dispatcher, self.shards, self.settings, self.host, self._trainer)
        self._finite_buffers = self.model.buffers.read()[0].isfinite()  # an attention mask starts infinite
        vars(self).pop("_traffic", None)

    def reset_state(self) -> None:
        """Between rounds, drop all that the server and the workers keep, but the model and the best one so far."""
        host = self.host
        host.server_state = {scope: kept for scope, kept in host.server_state.items() if scope == best.SCOPE}
        host.worker_state = WorkerState(host.device, self.settings.state_memory, host.worker_state.folder)

    def use(self, transport: Transport) -> None:
        """Before the first round, join other processes that hold a copy of this simulation, as after a fork."""
        self.host.transport = self.dispatcher.transport = transport

    def step(self) -> Rows:
        """Run the next round, and give its rows for the log's `train`, `collectives` and `messages` tables."""
        host, evolution = self.host, self.settings.evolution
        if evolution and self.round and self.round % self.horizon == 0:
            with tuned(host.device, self.settings.threads):
                evolution.begin(self)
        if self._backbone:
            self._backbone.before_round()
        start = perf_counter()
        host.begin_round()
        self._trainer.begin_round()
        self._server.course = course = Course()
        with tuned(host.device, self.settings.threads), borrowed_globals():
            begun = now()
            try:
                self.settings.algorithm.round(self)
            except SkipRound:
                course.skipped = True
            course.update_seconds = now() - begun - host.ledger.simulating_seconds
            self.timer.add("update", course.update_seconds)
            self._trainer.close(course.skipped)
            accounts = host.meet("the round's end", host.ledger.close())
            statistics = self.model.buffers.read()[0].where(self._finite_buffers, 0.0)
            if not (is_finite(self.model.weights) and is_finite(statistics)):
                raise Diverged(self.round, None)
        rows = round_rows(self.round, accounts, course, self.in_step, self.aggregator.layerwise, self.clock)
        rows["train"]["seconds"] = [perf_counter() - start]
        self.timer.add("round", rows["train"]["seconds"][0])
        if evolution and self.round % self.horizon == 0:
            with tuned(host.device, self.settings.threads):
                rows |= evolution.end(self)
        return rows

    def evaluate(self) -> Rows:
        """Test the model, and give the rows for the log's `eval` table and, on request, `clients` and `best`."""
        if self._backbone:
            self._backbone.enter(self.round)
        with tuned(self.host.device, self.settings.threads):
            return self._evaluator.rows()

    def products(self) -> dict[str, object]:
        """What a finished run saves, by file name. Every process calls this."""
        products = {
            "model.pt": self.dispatcher.state_dict(),
            **best.products(self.host.server_state, self.model.module),
        }
        if self.settings.personal:
            products["personal.pt"] = self.personal_state()
        return products | (self.settings.evolution.products(self) if self.settings.evolution else {})

    def personal_state(self) -> dict[int, dict[str, Tensor]]:
        """Each worker's own tensors, by their names in the model's `state_dict`."""
        return self._evaluator.personal_state()

    @property
    def round(self) -> int:
        """The current round, from 1. Between rounds, the number that are done."""
        return self.host.round

    @property
    def state(self) -> dict[str, Any]:
        """The server's state: tensors and plain values, checkpointed."""
        return self._server.group.state

    @property
    def sent_weights(self) -> Tensor:
        """The weights that this round's workers got: the model's, unless the downlink compresses them."""
        received = self._server.course.received
        return self.model.weights if received is None else received

    def rng(self, purpose: str) -> torch.Generator:
        """The server's random stream for this round and purpose, from its start."""
        return self._server.group.rng(purpose)

    def log(self, name: str, value: float | Tensor) -> None:
        """Add a column to the round's row."""
        self._server.group.log(name, value)

    def sample(self, weighted: bool = False) -> Group:
        """This round's workers, weighted equally or by their examples. If none reports, the round is skipped."""
        with self.host.ledger.simulating():
            invited, reported, seconds = turnout(self.settings, self.round, self.planned_seconds)
        self._server.invite(invited, self.model)
        return self.group(reported, weighted, seconds)

    def group(self, workers: Iterable[int], weighted: bool = False, seconds: float | None = None) -> Group:
        """Workers of the algorithm's own choice. `seconds` is how long it planned to wait for them, if it did."""
        ids, course = sorted(set(workers)), self._server.course
        self._server.invite(ids, self.model)
        course.cohort.update(ids)
        course.decided_seconds = seconds
        self.in_step = self.in_step and len(ids) == self.settings.workers and seconds is None
        if not ids and not self.settings.private:  # noise must be added even to nothing
            raise SkipRound
        with self.host.ledger.simulating():
            weights = {worker: self.shards.size(worker) if weighted else 1 for worker in ids}
            costs = {worker: self._work(worker)[1] for worker in ids}
            return Group(
                self.host,
                weights,
                costs,
                self._total_examples if weighted else self.settings.workers,
                population_size=self.settings.workers,
                expected_size=self.settings.cohort_size,
            )

    def planned_seconds(self, worker: int) -> float:
        """How long a worker that starts now takes to download, train and upload. It depends on no measurement."""
        return self.clock.planned_seconds(self.round, worker, *self._work(worker), *self._traffic)

    def gradients(
        self, group: Group, at: PerWorker[Tensor] | None = None, *, same_batch: bool = False
    ) -> PerWorker[Tensor]:
        """Each worker's gradient on its next batch: at the model's weights, or at its own.

        With `same_batch` it is on the batch of the round's last call, with the same augmentation and dropout.
        """
        return self._trainer.gradients(group, lambda worker: self._start(worker, at), same_batch)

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
        spans = self._trainer.open(group, None, same_batch)
        charged = not self.settings.algorithm.decentralised
        if charged and self.model.buffers:
            nbytes = wire.nbytes(self.model.buffers.read())
            self._server.announce("broadcast", "buffers", self._server.course.invited, nbytes)
        return lambda worker: self._trainer.local_update(
            worker,
            group.weight(worker),
            self._start(worker, at),
            spans=spans,
            lr=lr,
            optimizer=optimizer,
            state=state(worker) if state else {},
            correction=correction,
            charged=charged,
        )

    def local_steps(self, worker: int) -> int:
        """The batches that a worker trains on in a round: what the algorithm's `batches_per_round` says."""
        return self._trainer.batches.in_stretch(worker)

    def aggregate(self, group: Group, update: PerWorker[Tensor]) -> Tensor:
        """The run's aggregator's estimate of the mean update, with any attack, diagnostics and downlink."""
        return self._server.aggregate(group, update, self.model.layout)

    @cached_property
    def _traffic(self) -> Traffic:
        """The bytes that one worker receives and sends in a round, from a trial on a random vector."""
        return probe(self.settings, self.model.layout, wire.nbytes(self.model.buffers.read()))

    def _start(self, worker: int, at: PerWorker[Tensor] | None) -> Tensor | None:
        """The worker's own weights. None stands for the model's, which cannot be held: they move as it trains."""
        weights = at(worker) if at else self._server.course.received
        return None if weights is None or weights.is_set_to(self.model.weights) else weights

    def _work(self, worker: int) -> tuple[int, int]:
        """A worker's batches in a round, and about how many examples are in them."""
        steps = self.local_steps(worker)
        return steps, steps * self.shards.size(worker) // self._trainer.batches.in_epoch(worker)
