"""The split of a run that gives a number of stages or a memory limit, and no cluster."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn

from gradwire.pipeline.profiling import profile
from gradwire.pipeline.tracing import Traced, trace
from gradwire_algorithms.planning.chain import Chain
from gradwire_algorithms.planning.cluster import MOST_DEVICES, Cluster
from gradwire_algorithms.planning.costs import Hardware, Problem, Schedule
from gradwire_algorithms.planning.parmesan import fitting, solve
from gradwire_experiments.planning.plans import Plan, describe


def split(
    model: nn.Module,
    inputs: Tensor | Sequence[Tensor],
    *,
    stages: int | None = None,
    memory_bytes: float | None = None,
    microbatches: int,
    schedule: Schedule = "1f1b",
    optimizer_states: int = 1,
    traced: Traced | None = None,
) -> Plan:
    """Plan stages of balanced FLOPs for the micro-batch `inputs`: `stages`, or the fewest in `memory_bytes` each."""
    graph = profile(traced or trace(model, inputs), type(model).__name__)
    chain = Chain.of(graph, Cluster.flops_per_second, optimizer_states)

    def on(count: int, exactly: int | None) -> Problem:
        hardware = Hardware.unlinked(np.ones(count), np.full(count, float(memory_bytes or math.inf)))
        return Problem(chain, hardware, microbatches, schedule, stages=exactly)

    if stages is None:
        most = min(microbatches if schedule == "1f1b" else MOST_DEVICES, MOST_DEVICES)
        stages = len(fitting(on(most, None)).teams)
    problem = on(stages, stages)
    return describe(graph, problem, solve(problem, k=len(chain)), [str(stage) for stage in range(stages)])
