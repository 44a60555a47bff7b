"""A config made ready to train: its data read, its simulation built and its processes joined."""

from typing import TYPE_CHECKING, Any, cast

import torch

from gradwire.comm.transport import Alone, Transport
from gradwire.config.functions import load_function
from gradwire.data import Data
from gradwire.devices import tuned
from gradwire.errors import ConfigError
from gradwire.simulation import Simulation
from gradwire.task import sync_batchnorm
from gradwire_experiments.config.run_config import Config

if TYPE_CHECKING:  # it takes seconds to import
    from gradwire.pipeline.simulation import PipelineSimulation


def load_data(config: Config) -> Data:
    """The data as the run sees it."""
    with tuned(torch.device("cpu"), config.threads):
        return config.data.load()


def prepare(config: Config, transport: Transport | None = None, data: Data | None = None) -> Simulation:
    """Nothing is written, and no other process is waited for. `data` is the config's, if it is loaded already."""
    transport, data = transport or Alone(), data or load_data(config)
    options: dict[str, Any] = {
        "partition": config.data.partition,
        "loss": load_function(config.loss) if config.loss else None,
        "metrics": load_function(config.metrics) if config.metrics else None,
    }
    if config.pipeline:
        from gradwire_experiments.training import pipelines

        return pipelines.prepare(config, config.pipeline, data, transport.rank, **options)
    return Simulation(config.model, data, config, transport=transport, **options)


def join(sim: Simulation, transport: Transport) -> Simulation:
    """What this process steps, once all have prepared. Every process calls this."""
    if staged := as_pipeline(sim):
        return staged.joined(transport)
    sim.use(transport)
    return sim


def as_pipeline(sim: Simulation) -> "PipelineSimulation | None":
    """The same simulation, if it is a pipeline's stage."""
    return cast("PipelineSimulation", sim) if getattr(sim.settings, "pipeline", None) else None


def world(sim: Simulation) -> Transport:
    """All the run's processes. A stage's own transport joins only its replicas."""
    return staged.world if (staged := as_pipeline(sim)) else sim.host.transport


def stages(sim: Simulation) -> int:
    """The processes over which one worker is spread."""
    return staged.split.stages if (staged := as_pipeline(sim)) else 1


def fewest_processes(sim: Simulation) -> int:
    """Those without which the run cannot start."""
    return sim.settings.workers if sim.dispatcher.sync_batchnorm else stages(sim)


def check_processes(sim: Simulation, processes: int) -> None:
    """Raise `ConfigError` unless the run can work on so many."""
    if sim.dispatcher.sync_batchnorm:
        sync_batchnorm.check_processes(sim.settings.workers, processes)
    if processes % (count := stages(sim)):
        problem = f"has {count} stages, so it needs {count} processes or a multiple of that, not {processes}."
        raise ConfigError(problem, "pipeline")
