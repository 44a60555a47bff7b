"""The transport over MPI, through mpi4py. It sends raw bytes, as MPI's reductions are unsafe on narrow types."""

import os
import time
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from gradwire.comm.transport.base import Transport
from gradwire.errors import TransportError
from gradwire.launcher import Launcher

_LONGEST = 2**30  # bytes in one call: Open MPI counts in 32 bits
_ADVICE = (
    "Use the mpirun that belongs to the library. The `mpich` wheel hides the system's MPI: "
    "uninstall it, or choose the library with MPI4PY_MPIABI=openmpi or MPI4PY_LIBMPI=/path/to/libmpi.so."
)


class MPITransport(Transport):
    """A transport over the ranks of an MPI communicator."""

    name = "mpi"

    def __init__(self, communicator: Any) -> None:
        self.communicator = communicator
        self.rank, self.size = communicator.Get_rank(), communicator.Get_size()

    @classmethod
    def start(cls, launcher: Launcher | None) -> Self:
        """Return a transport over all the job's ranks, after checking that MPI and the launcher agree on them."""
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise TransportError(
                f"no MPI library could be loaded ({str(error).splitlines()[0]}). "
                "Load your cluster's MPI, or install one with `pip install mpich`."
            ) from None
        world = cls(MPI.COMM_WORLD)
        if launcher and (world.rank != launcher.rank or launcher.size not in (None, world.size)):
            library = " ".join(MPI.Get_library_version().split()[:3]).rstrip(",\0")
            raise TransportError(
                f"the launcher does not match the MPI library: it started {launcher.size or 'several'} "
                f"processes, but the library ({library}) sees {world.size}. {_ADVICE}"
            )
        return world

    def abort(self, code: int) -> NoReturn:
        time.sleep(0.2)  # the launcher drops output that it has not forwarded yet
        self.communicator.Abort(code)
        os._exit(code)

    def _divided(self, teams: Sequence[int]) -> Transport:
        return MPITransport(self.communicator.Split(teams[self.rank], self.rank))

    def _all_to_all(self, parts: list[Tensor], sizes: Sequence[int]) -> Tensor:
        received = torch.empty(sum(sizes), dtype=torch.uint8)
        requests = []
        for rank, (part, place) in enumerate(zip(parts, received.split(list(sizes)), strict=True)):
            if rank == self.rank:
                place.copy_(part)
                continue
            requests += [self.communicator.Irecv(piece.numpy(), rank) for piece in _pieces(place)]
            requests += [self.communicator.Isend(piece.numpy(), rank) for piece in _pieces(part)]
        _finish(requests)
        return received

    def _all_gather(self, part: Tensor, sizes: Sequence[int]) -> Tensor:
        if sum(sizes) > _LONGEST or not all(sizes):
            return super()._all_gather(part, sizes)
        received = torch.empty(sum(sizes), dtype=torch.uint8)
        places = (list(sizes), [0, *accumulate(sizes[:-1])])
        _finish([self.communicator.Iallgatherv(part.numpy(), [received.numpy(), places])])
        return received

    def _all_reduce(self, values: Tensor) -> Tensor:
        from mpi4py import MPI

        for piece in _pieces(values):
            self.communicator.Allreduce(MPI.IN_PLACE, piece.numpy())
        return values


def _pieces(data: Tensor) -> Sequence[Tensor]:
    return data.split(_LONGEST) if len(data) else ()


def _finish(requests: list[Any]) -> None:
    """Wait for the requests while yielding the core. MPI's own wait spins, and starves ranks that share the core."""
    start = time.perf_counter()
    while requests and not requests[0].Testall(requests):
        if time.perf_counter() - start < 0.002:
            os.sched_yield()
        else:
            time.sleep(2e-5)
