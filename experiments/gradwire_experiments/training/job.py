"""A config made ready to train: its data read, its simulation built and its processes joined."""

import torch

from gradwire.comm.transport import Alone, Transport
from gradwire.config.functions import load_function
from gradwire.data import Data
from gradwire.devices import reproducible
from gradwire.simulation import Simulation
from gradwire.task.task import task_for
from gradwire_experiments.config.run_config import Config


def load_data(config: Config) -> Data:
    """The data as the run sees it."""
    with reproducible(torch.device("cpu"), config.threads):
        return config.data.load()


def prepare(config: Config, transport: Transport | None = None, data: Data | None = None) -> Simulation:
    """The run's simulation. Nothing is written, and no other process is waited for.

    `data` is the config's, if it is loaded already.
    """
    transport, data = transport or Alone(), data or load_data(config)
    loss, metrics = (load_function(name) if name else None for name in (config.loss, config.metrics))
    task = task_for(data, loss, metrics)
    if config.pipeline:
        from gradwire_experiments.training import pipelines  # it takes seconds to import

        return pipelines.prepare(config, config.pipeline, data, task, transport.rank)
    return Simulation(
        config.model, data, config, partition=config.data.partition, transport=transport, task=task
    )


def join(config: Config, sim: Simulation, transport: Transport) -> Simulation:
    """The simulation that this process steps, connected to the others. Every process calls this."""
    if config.pipeline:
        from gradwire_experiments.training import pipelines

        sim = pipelines.for_rank(config, sim, transport.rank)
    sim.stepper.connect(transport)
    return sim
