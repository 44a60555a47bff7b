"""Each worker's speed and links. They are hashed from its id, so a population of any size costs nothing."""

import hashlib

import numpy as np

from gradwire.errors import ConfigError
from gradwire.timing.compute import Compute
from gradwire.timing.network import Network
from gradwire.timing.rounds import Floats, Ints
from gradwire.timing.workers_file import WorkersFile


class Population:
    """The workers' speeds and links. Each method maps an array of worker ids to arrays of that shape."""

    def __init__(
        self, network: Network, compute: Compute, workers: int, seed: int, table: WorkersFile | None = None
    ) -> None:
        """`table` stands in for the content of `compute.workers_file`."""
        self._network, self._compute, self._seed = network, compute, seed
        try:
            path = compute.workers_file
            self.table = table or (WorkersFile.read(path, workers) if path else None)
        except ConfigError as error:
            raise error.at("compute.workers_file") from None

    def slowness(self, rounds: Ints, workers: Ints) -> Floats:
        """Return the factor on each worker's computing time. `rounds` has the round number of each row."""
        compute = self._compute
        slowness = 1 / (
            self._listed("speed", workers, 1.0) * self._factor("speed", workers, compute.speed_spread)
        )
        if compute.stragglers:
            straggles = self.uniform("straggler", rounds[:, None], workers) < compute.stragglers
            return np.where(straggles, slowness * compute.straggler_slowdown, slowness)
        return slowness

    def links(self, workers: Ints) -> tuple[Floats, Floats]:
        """Return the bytes per second from each worker, and to it."""
        network = self._network
        factor = self._factor("bandwidth", workers, network.bandwidth_spread)
        return (
            factor * self._listed("uplink", workers, network.uplink or network.bandwidth),
            factor * self._listed("downlink", workers, network.downlink or network.bandwidth),
        )

    def uniform(self, purpose: str, *keys: Ints) -> Floats:
        """Hash the seed, the purpose and the keys to numbers between 0 and 1, by SplitMix64's mixing function."""
        digest = hashlib.shake_128(f"{self._seed} {purpose}".encode()).digest(8)
        x = np.frombuffer(digest, "<u8")
        for key in keys:
            x = x + key.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
            x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
            x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
            x = x ^ x >> np.uint64(31)
        return np.asarray(((x >> np.uint64(12)) + 0.5) / 2**52, np.float64)

    def _factor(self, purpose: str, workers: Ints, spread: float) -> Floats | float:
        if not spread:
            return 1.0
        radius, turn = self.uniform(f"{purpose} radius", workers), self.uniform(f"{purpose} turn", workers)
        normal: Floats = np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * turn)  # Box and Muller
        return np.exp(spread * normal)

    def _listed(self, column: str, workers: Ints, default: float) -> Floats:
        if not self.table:
            return np.full(workers.shape, float(default))
        values = self.table.look_up(column, workers)
        return np.where(np.isnan(values), float(default), values)
