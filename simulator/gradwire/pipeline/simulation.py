"""A simulation whose workers are replicas of a pipeline. Each process simulates one stage of some of them."""

import math
from collections.abc import Iterable
from time import perf_counter
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor

from gradwire.comm.collectives import PerWorker
from gradwire.comm.group import Group
from gradwire.comm.transport import Alone, Distributed, Transport
from gradwire.data import Data, Partition
from gradwire.data.examples import spread
from gradwire.devices import tuned
from gradwire.errors import ConfigError, Diverged
from gradwire.pipeline.clock import PipelineClock
from gradwire.pipeline.rows import StageRound, merge
from gradwire.pipeline.settings import Schedule
from gradwire.pipeline.split import FLOPS, Split
from gradwire.pipeline.stage import StageDispatcher
from gradwire.rounds.settings import Settings
from gradwire.simulation import Simulation
from gradwire.storage.table import Rows
from gradwire.task.objective import Loss, Metrics
from gradwire.timing.clock import Clock
from gradwire.timing.compute import Compute
from gradwire.timing.record import Round


class PipelineSimulation(Simulation):
    """The ordinary simulation of one stage, among that stage's processes. `joined` makes it ready to step.

    Rank r runs stage r mod S, and S ranks in a row make a line. Worker w is on line w mod the number of lines.
    """

    dispatcher: StageDispatcher

    def __init__(
        self,
        split: Split,
        data: Data,
        settings: Settings,
        *,
        microbatches: int,
        schedule: Schedule,
        stage: int = 0,
        partition: Partition | str | dict[str, Any] = "iid",
        loss: Loss | None = None,
        metrics: Metrics | None = None,
    ) -> None:
        self.split, self.stage = split, stage
        self.world: Transport = Alone()
        options = {"seed": settings.seed, "precision": settings.precision, "loss": loss, "metrics": metrics}
        dispatcher = StageDispatcher(settings.device, split, stage, data, microbatches, schedule, **options)
        super().__init__(dispatcher, data, settings, partition=partition)
        self._options: dict[str, Any] = {"microbatches": microbatches, "schedule": schedule}
        self._options |= {"partition": partition, "loss": loss, "metrics": metrics}
        self.profile = split.profile()
        rest = (settings.workers, settings.seed, self.profile)
        self.clock: _Noting = _Noting(settings.network, settings.compute, *rest)
        flops = np.array([[entry[key] for key in FLOPS] for entry in split.table], float)
        flops = flops if flops.any() else flops + np.array([1, 2])
        self._pipeline_clock = PipelineClock(
            self.clock,
            Clock(settings.network, Compute(speedup=settings.compute.speedup), *rest),
            (flops / flops.sum()).tolist(),
            schedule,
            lambda examples: dispatcher.sizes(examples, training=True),
        )
        with tuned(self.host.device, settings.threads):
            self._trace_all()

    def joined(self, world: Transport) -> "PipelineSimulation":
        """This process's stage, connected to the others. Every process calls this."""
        stages = self.split.stages
        stage = world.rank % stages
        sim = self
        if stage != self.stage:
            sim = PipelineSimulation(
                self.split, self.dispatcher.data, self.settings, stage=stage, **self._options
            )
        self.split.release()
        sim.world = world
        if stages == 1:
            sim.use(world)
            return sim
        sim.use(world.divided([rank % stages for rank in range(world.size)]))
        everyone = Distributed() if dist.is_initialized() else Distributed.start_over(world, sim.host.device)
        everyone.on_waiting = world.on_waiting
        sim.dispatcher.line = everyone.divided([rank // stages for rank in range(world.size)])
        return sim

    def step(self) -> Rows:
        start, own = perf_counter(), self._step_stage()
        waiting, stages = perf_counter(), []
        for each in self.dispatcher.line.share("the stages' rounds", own):
            if isinstance(each, Diverged):
                raise each
            stages.append(each)
        for name in ("wait", "round"):
            self.timer.seconds[name] += perf_counter() - waiting
        rows = merge(stages)
        rows["train"]["modelled_seconds"] = [self._pipeline_clock.seconds(stages)]
        rows["train"]["seconds"] = [perf_counter() - start]
        return rows

    def products(self) -> dict[str, object]:
        """The unsplit model's, on rank 0."""
        products = super().products()
        if self.host.transport.rank:
            return {}
        return {name: self.dispatcher.merged(state) for name, state in products.items()}  # type: ignore[arg-type]

    def group(self, workers: Iterable[int], weighted: bool = False, seconds: float | None = None) -> Group:
        workers = list(workers)
        self.host.homes |= {worker: self.home(worker) for worker in workers}
        return super().group(workers, weighted, seconds)

    def home(self, worker: int) -> int:
        """The line that hosts a worker. All stages must agree on it, whether they keep state or not."""
        return worker % self.host.transport.size

    def aggregate(self, group: Group, update: PerWorker[Tensor]) -> Tensor:
        """Each stage has random streams of its own."""
        return super().aggregate(
            group.scope(f"stage{self.stage}") if self.split.stages > 1 else group, update
        )

    def planned_seconds(self, worker: int) -> float:
        raise ConfigError("cannot be combined with an algorithm that plans its workers' times.", "pipeline")

    def _step_stage(self) -> StageRound | Diverged:
        """One stage's weights may diverge alone, and the others must hear of it."""
        dispatcher = self.dispatcher
        dispatcher.sent, dispatcher.reported = dict.fromkeys(dispatcher.sent, 0), []
        try:
            rows = super().step()
        except Diverged as error:
            return error
        except Exception as error:
            error.add_note(f"Raised in stage {self.stage}, on the job's rank {self.world.rank}.")
            raise
        met = self.host.meet("the stage's traffic", (*dispatcher.sent.values(), dispatcher.reported))
        forward, backward, reported = zip(*met, strict=True)
        return StageRound(
            rows, self.clock.record, dispatcher.idle, max(reported), sum(forward), sum(backward)
        )

    def _trace_all(self) -> None:
        """Trace each size of micro-batch now, so that none fails or takes its time in a round."""
        size, data = self.settings.batch_size, self.dispatcher.data
        shards = {self.shards.size(int(worker)) for worker in spread(self.settings.workers, 10_000)}
        tests = {len(part) for part in (data.test, data.validation) if part is not None}
        for training, counts, full in ((True, shards, size), (False, tests, self.dispatcher.test_batch)):
            for batch in {batch for count in counts for batch in (min(count, full), count % full) if batch}:
                for examples in set(self.dispatcher.sizes(batch, training)):
                    self.dispatcher.piece(examples, training)


class _Noting(Clock):
    """Keeps a stage's round, which can be timed only together with the others'."""

    record: Round

    def seconds(self, round: Round) -> float:
        self.record = round
        return math.nan
