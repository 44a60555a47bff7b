"""From a profile and a cluster to a plan."""

from pathlib import Path
from typing import Literal

from gradwire.errors import ConfigError
from gradwire.pipeline.graph import OperatorGraph
from gradwire_algorithms.planning.chain import Chain
from gradwire_algorithms.planning.cluster import Cluster
from gradwire_algorithms.planning.costs import Hardware, Problem, Schedule
from gradwire_algorithms.planning.parmesan import solve
from gradwire_experiments.config.config_files import read_table
from gradwire_experiments.planning.plans import Plan, describe

OptimizerName = Literal["sgd", "momentum", "adam"]
OPTIMIZER_STATES: dict[OptimizerName, int] = {"sgd": 0, "momentum": 1, "adam": 2}


def read_cluster(path: Path) -> Cluster:
    """Read and check a cluster file."""
    table = read_table(path)
    try:
        return Cluster.build(table)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def usual_microbatches(devices: int, batch_size: int | None = None) -> int:
    """Return four micro-batches for each device, as GPipe advises, or the most below that divide the batch."""
    return max(count for count in range(1, 4 * max(devices, 1) + 1) if not (batch_size or 0) % count)


def plan(
    graph: OperatorGraph,
    cluster: Cluster,
    *,
    microbatches: int | None = None,
    schedule: Schedule = "1f1b",
    optimizer: OptimizerName = "momentum",
    replicas: int = 1,
    stages: int | None = None,
    k: int | None = None,
) -> Plan:
    """Find the split of `graph` over `cluster` whose slowest stage is fastest."""
    chain = Chain.of(graph, cluster.flops_per_second, OPTIMIZER_STATES[optimizer])
    microbatches = microbatches or usual_microbatches(stages or len(cluster.devices) // replicas)
    problem = Problem(chain, Hardware.of(cluster), microbatches, schedule, replicas, stages)
    return describe(graph, problem, solve(problem, k), [device.name for device in cluster.devices])
