"""Measuring the real links between a job's processes, and fitting the ring's formula to them."""

import socket
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import tomli_w
import torch

from gradwire import Bandwidth, Seconds, Size
from gradwire.comm.transport import Transport
from gradwire.errors import TransportError
from gradwire.timer import now

HEADER = "# Measured by gradwire calibrate"
_SMALLEST_BYTES, _BATCHES, _BATCH_SECONDS, _LONGEST_SECONDS = 256, 5, 0.04, 0.4


@dataclass(frozen=True)
class Fit:
    """The bandwidth and latency that explain the measured all-reduces best."""

    bandwidth: Bandwidth
    latency: Seconds
    sizes: list[int]
    measured_seconds: list[float]
    fitted_seconds: list[float]

    @classmethod
    def of(cls, processes: int, sizes: Sequence[int], seconds: Sequence[float]) -> Self:
        """Fit 2(P − 1)(α + n/(PB)) by least squares of the relative errors, to three figures, with α ≥ 0.

        Only the two smallest and the two largest sizes are fitted. In between, latency and transfer hide
        each other, which would pass for more bandwidth than the link has.
        """
        terms = 2 * (processes - 1) * np.array([[1, size / processes] for size in sizes])
        scaled, ones = (terms / np.array(seconds)[:, None])[[0, 1, -2, -1]], np.ones(4)
        latency, per_byte = np.linalg.lstsq(scaled, ones, rcond=None)[0]
        if latency < 0:
            latency, per_byte = 0.0, np.linalg.lstsq(scaled[:, 1:], ones, rcond=None)[0][0]
        if per_byte <= 0 or seconds[-1] < 2 * seconds[0]:
            error = TransportError(
                "large messages took hardly longer than small ones. Try a higher --largest."
            )
            error.everywhere = True  # every process has the same times
            raise error
        bandwidth, hop = Bandwidth(f"{8 / per_byte:.3g} bit/s"), Seconds(f"{latency:.3g} s")
        return cls(bandwidth, hop, list(sizes), list(seconds), (terms @ [hop, 1 / bandwidth]).tolist())

    @property
    def errors(self) -> list[float]:
        """The relative error of the fitted time at each size."""
        return [fit / real - 1 for fit, real in zip(self.fitted_seconds, self.measured_seconds, strict=True)]

    @property
    def network(self) -> dict[str, str]:
        """The `[network]` table."""
        return {"topology": "ring", "bandwidth": str(self.bandwidth), "latency": str(self.latency)}

    @property
    def summary(self) -> dict[str, float]:
        """The median and the largest of the errors' magnitudes."""
        errors = [abs(error) for error in self.errors]
        return {"median_error": statistics.median(errors), "largest_error": max(errors)}

    def toml(self, job: str) -> str:
        """Write the `[network]` table, under comments that hold the measurements."""
        lines = [
            f"{HEADER}: {job}.",
            "# The fit's error is {median_error:.0%} at the median and {largest_error:.0%} at most.".format(
                **self.summary
            ),
            f"#{'all-reduce':>12}{'measured':>11}{'fitted':>11}{'error':>8}",
        ]
        for size, real, fit, error in zip(
            self.sizes, self.measured_seconds, self.fitted_seconds, self.errors, strict=True
        ):
            lines.append(
                f"#{Size.of(size).brief():>12}{Seconds.of(real).brief():>11}{Seconds.of(fit).brief():>11}{error:>+8.0%}"
            )
        return "\n".join([*lines, tomli_w.dumps({"network": self.network})])


def describe(transport: Transport) -> str:
    """Name the job's processes, hosts and transport in a few words."""
    hosts = len(set(transport.all_gather_objects("finding the hosts", socket.gethostname())))
    return f"{transport.size} processes on {hosts} host{'s' * (hosts > 1)}, over {transport.name}"


def measure(transport: Transport, largest_bytes: float) -> Fit:
    """Time an all-reduce's traffic at growing sizes, up to the largest or until one is slow."""
    sizes, times, part = list[int](), list[float](), _SMALLEST_BYTES
    while len(sizes) < 4 or (part * transport.size <= largest_bytes and times[-1] < _LONGEST_SECONDS):
        slices = [torch.ones(part, dtype=torch.uint8, device=transport.device)] * transport.size
        _seconds(transport, slices, 1)  # connections and buffers are made on first use
        count = max(round(_BATCH_SECONDS / _seconds(transport, slices, 1)), 1)
        sizes.append(part * transport.size)
        times.append(statistics.median(_seconds(transport, slices, count) for _ in range(_BATCHES)))
        part *= 4
    return Fit.of(transport.size, sizes, times)


def _seconds(transport: Transport, slices: list[torch.Tensor], count: int) -> float:
    """Time one all-reduce on the slowest process. All get that value, and so take the same decisions."""
    sizes = [len(each) for each in slices]
    transport.all_gather_objects("starting a measurement", None)
    start = now()
    for _ in range(count):
        transport.all_gather(transport.all_to_all(slices, sizes)[0], sizes)
    return max(transport.all_gather_objects("ending a measurement", now() - start)) / count
