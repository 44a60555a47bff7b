"""Preparing a config for training: loading its data, building its simulation and connecting its processes."""

import torch

from gradwire.comm.transport import Alone, Transport
from gradwire.config.functions import load_function
from gradwire.data import Data
from gradwire.devices import reproducible
from gradwire.simulation import Simulation
from gradwire.task.task import task_for
from gradwire_experiments.config.run_config import Config


def load_data(config: Config) -> Data:
    """Load the config's data, with the run's number of threads."""
    with reproducible(torch.device("cpu"), config.threads):
        return config.data.load()


def prepare(config: Config, transport: Transport | None = None, data: Data | None = None) -> Simulation:
    """Build the run's simulation, without writing anything or waiting for other processes.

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
    """Connect to the other processes, and return the simulation that this one runs. Every process calls this."""
    if config.pipeline:
        from gradwire_experiments.training import pipelines

        sim = pipelines.for_rank(config, sim, transport.rank)
    sim.stepper.connect(transport)
    return sim
