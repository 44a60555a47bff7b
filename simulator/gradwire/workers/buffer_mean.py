"""BatchNorm statistics and other buffers in a round: swapped for each worker, and averaged at its end."""

import torch

from gradwire.comm import wire
from gradwire.comm.host import Host
from gradwire.comm.reduction import Reduction
from gradwire.task.flat import Buffers
from gradwire.timing.record import Message


class BufferMean:
    """Streams the workers' statistics into a weighted mean. Counters take the largest value."""

    def __init__(self, buffers: Buffers, host: Host) -> None:
        self._buffers, self._host = buffers, host
        self.start = buffers.read()
        self._reductions = [Reduction("mean", host.device), Reduction("max", host.device)]
        self._charged: set[int] = set()

    def add(self, worker: int, weight: int, charged: bool) -> None:
        """Add the model's current buffers to the mean, as this worker's."""
        if charged:
            self._charged.add(worker)
        for reduction, vector in zip(self._reductions, self._buffers.read(), strict=True):
            if weight and len(vector):
                reduction.add(vector, weight)

    def finish(self) -> None:
        """Reduce the buffers across the processes, and write the result into each process's model."""
        host, nbytes = self._host, wire.nbytes(self.start)
        everyone = host.all_gather_in_round(
            "the buffers' mean", [reduction.share for reduction in self._reductions]
        )
        results: list[torch.Tensor] = []
        for reduction, shares, start in zip(
            self._reductions, zip(*everyone, strict=True), self.start, strict=True
        ):
            with host.timer("communicate"):
                results.append(reduction.finish(host.transport, list(shares)) if any(shares) else start)
        self._buffers.write(results)
        host.ledger.record(
            "all_reduce", "buffers", {worker: Message(nbytes, nbytes) for worker in self._charged}
        )
