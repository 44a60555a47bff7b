"""Transports move bytes between processes. All arithmetic happens above them."""

from typing import Literal

import torch
import torch.distributed as dist

from gradwire import launcher
from gradwire.comm.transport.base import Alone as Alone
from gradwire.comm.transport.base import Transport as Transport
from gradwire.comm.transport.distributed import Distributed as Distributed
from gradwire.errors import ConfigError


def connect(kind: Literal["auto", "mpi", "torch"] = "auto", device: torch.device | str = "cpu") -> Transport:
    """Join the other processes of this job, if a launcher started any."""
    started = launcher.detect()
    if kind != "mpi" and dist.is_initialized():
        return Distributed()
    if started and started.transport == "torch":
        if kind == "mpi":
            raise ConfigError('"mpi" needs mpirun, but torchrun started this job.', "transport")
        return Distributed.start(device)
    if not started and kind != "mpi":
        return Alone()

    from gradwire.comm.transport.mpi import MPITransport

    world = MPITransport.start(started)
    return Distributed.start_over(world, device) if kind == "torch" else world
