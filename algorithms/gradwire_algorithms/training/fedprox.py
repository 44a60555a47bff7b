"""FedProx (Li et al., 2020), with the same amount of local work for slow and fast workers."""

from dataclasses import dataclass

from gradwire import Correction, NonNegative, Round
from gradwire_algorithms.training.fedavg import FedAvg


@dataclass(frozen=True, kw_only=True)
class FedProx(FedAvg):
    """FedAvg, in which workers add μ/2 ‖w − w₀‖² to their loss. The logged loss is without that term."""

    mu: NonNegative = 0.01

    def correction(self, sim: Round) -> Correction:
        start = sim.sent_weights.clone()
        return lambda worker, weights, gradient: gradient.add_(weights - start, alpha=self.mu)
