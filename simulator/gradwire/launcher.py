"""Which launcher started this process, as its environment tells."""

import os
import warnings
from dataclasses import dataclass
from typing import Literal

from gradwire.errors import GradwireWarning


@dataclass(frozen=True)
class Launcher:
    """This process's rank in the job, as the launcher reports it. `size` is None if the launcher gives none."""

    transport: Literal["mpi", "torch"]
    rank: int
    size: int | None
    local_rank: int
    local_size: int = 1  # the ranks on this machine, if it says


# The innermost launcher comes first: torchrun is often started by mpirun or srun.
_VARIABLES: list[tuple[Literal["mpi", "torch"], str, str, str]] = [
    ("torch", "RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("mpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("mpi", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("mpi", "PMIX_RANK", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
]
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def detect() -> Launcher | None:
    """Return the launcher, or None if the process was started without one."""
    env = os.environ
    for transport, rank, size, local_rank in _VARIABLES:
        if rank in env and (transport == "mpi" or (size in env and "MASTER_ADDR" in env)):
            local = int(env.get(local_rank) or env.get("SLURM_LOCALID") or 0)
            here = next((int(env[name]) for name in _LOCAL_SIZES if name in env), 1)
            return Launcher(transport, int(env[rank]), int(env[size]) if size in env else None, local, here)
    # srun without MPI support: MPI then sees one process, which the size check reports.
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        tasks = int(env["SLURM_STEP_NUM_TASKS"])
        return Launcher("mpi", int(env["SLURM_PROCID"]), tasks, int(env.get("SLURM_LOCALID", 0)))
    return None


def warn(problem: str) -> None:
    """Issue a warning on rank 0 only."""
    if not (started := detect()) or started.rank == 0:
        warnings.warn(problem, GradwireWarning, stacklevel=2)
