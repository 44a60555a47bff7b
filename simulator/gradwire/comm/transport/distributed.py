"""The transport over torch.distributed: gloo on the CPU, NCCL on CUDA."""

import atexit
import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire import launcher
from gradwire.comm.transport.base import Transport
from gradwire.errors import LostContact

# The library cannot tell a slow rank from a stalled one, so the runner's watchdog judges that instead.
_PATIENCE = timedelta(days=30)
_TAG = 0x6777  # keeps these messages apart from any that the caller sends in the same group
_PROBE_TAG = _TAG + 1  # nothing is ever sent with it


class Distributed(Transport):
    """A transport over a process group that is already started. The default group has all the ranks."""

    name = "torch"

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group
        self._outer: Transport | None = None
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if dist.get_backend(group) == "nccl":
            self.device = torch.device("cuda", torch.cuda.current_device())

    @classmethod
    def start(cls, device: torch.device | str, **rendezvous: Any) -> Self:
        """Start the process group: from torchrun's environment, or from a store, rank and world size."""
        started = launcher.detect()
        # NCCL's ranks cannot share a GPU.
        apart = not started or started.local_size <= torch.cuda.device_count()
        backend = "nccl" if torch.device(device).type == "cuda" and apart else "gloo"
        if backend == "nccl":
            torch.cuda.set_device(device)
        dist.init_process_group(backend, timeout=_PATIENCE, **rendezvous)
        transport = cls()
        atexit.register(transport.close)  # or gloo's threads may abort the process as it ends
        return transport

    @classmethod
    def start_on_this_host(cls, folder: Path, rank: int, size: int) -> Self:
        """Start gloo over the loopback interface. The processes find each other through a file in `folder`."""
        interfaces = (name for _, name in socket.if_nameindex())
        os.environ["GLOO_SOCKET_IFNAME"] = next(name for name in interfaces if name.lower().startswith("lo"))
        return cls.start("cpu", store=dist.FileStore(str(folder / "store"), size), rank=rank, world_size=size)

    @classmethod
    def start_over(cls, outer: Transport, device: torch.device | str) -> Self:
        """Start the process group on the ranks of `outer`, which distributes the address of rank 0's store."""
        hosts = outer.all_gather_objects("finding the hosts", socket.gethostname())
        host = "127.0.0.1" if len(set(hosts)) == 1 else hosts[0]
        server = dist.TCPStore(host, 0, outer.size, True, wait_for_workers=False) if outer.rank == 0 else None
        port = outer.all_gather_objects("finding the store", server.port if server else 0)[0]
        store = server or dist.TCPStore(host, port, outer.size)
        transport = cls.start(device, store=store, rank=outer.rank, world_size=outer.size)
        transport._outer = outer
        return transport

    def abort(self, code: int) -> NoReturn:
        if self._outer:
            self._outer.abort(code)
        super().abort(code)

    def close(self) -> None:
        if self.group is None and dist.is_initialized():
            # gloo's threads need the interpreter to release their last work, and abort if it is exiting.
            time.sleep(0.1)
            dist.destroy_process_group()

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Wrap a blocking torch.distributed call on `group`: time it, and raise `LostContact` if a rank is lost."""
        with self._blocked(), self._connected():
            yield

    def _divided(self, teams: Sequence[int]) -> Transport:
        if self.group is not None:
            return super()._divided(teams)
        members = [[rank for rank in range(self.size) if teams[rank] == team] for team in sorted(set(teams))]
        with self.connected():
            own, _ = dist.new_subgroups_by_enumeration(members, timeout=_PATIENCE)
        assert isinstance(own, dist.ProcessGroup)
        return Distributed(own)

    def _all_to_all(self, parts: list[Tensor], sizes: Sequence[int]) -> Tensor:
        received = torch.empty(sum(sizes), dtype=torch.uint8, device=self.device)
        with self._connected():
            if self.device.type == "cpu":
                self._pairwise(parts, received.split(list(sizes)))
            else:
                dist.all_to_all_single(
                    received, torch.cat(parts), list(sizes), list(map(len, parts)), self.group
                )
        return received

    def _pairwise(self, parts: Sequence[Tensor], places: Sequence[Tensor]) -> None:
        """Run an all-to-all as point-to-point messages, posting the receives before the sends.

        gloo's own sends first, so its requests queue behind its data. That can double the time on a slow link.
        """
        group = self.group or dist.group.WORLD
        assert group
        others = [(self.rank + step) % self.size for step in range(1, self.size)]
        outgoing = [(rank, parts[rank].contiguous()) for rank in others if len(parts[rank])]
        requests = [group.recv([places[rank]], rank, _TAG) for rank in others if len(places[rank])]
        requests += [group.send([part], rank, _TAG) for rank, part in outgoing]
        places[self.rank].copy_(parts[self.rank])
        for request in requests:
            request.wait()

    def _all_reduce(self, values: Tensor) -> Tensor:
        with self._connected():
            dist.all_reduce(values, group=self.group)
        return values

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not self._is_cut(error):
                raise
            cause = str(error).partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
            raise LostContact(f"lost contact with another rank ({cause}).") from None

    def _is_cut(self, error: RuntimeError) -> bool:
        """Return whether the error came from a broken connection.

        gloo's errors all have one type, so this posts a receive from each rank. That fails at once if it is closed.
        """
        group = self.group or dist.group.WORLD
        if self.device.type != "cpu" or not group:
            return isinstance(error, dist.DistNetworkError | dist.DistBackendError)
        try:
            for rank in set(range(self.size)) - {self.rank}:
                group.recv([torch.empty(1)], rank, _PROBE_TAG)
        except RuntimeError:
            return True
        return False
