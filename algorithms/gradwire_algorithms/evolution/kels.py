"""Kernel-level splitting (Taha et al., 2021), whose kept part is a narrower network of its own."""

from dataclasses import dataclass

from torch import nn

from gradwire import ConfigError, Simulation
from gradwire_algorithms.evolution.slim import Slimming
from gradwire_algorithms.evolution.split import KnowledgeEvolution, Masks


@dataclass(frozen=True, kw_only=True)
class KELS(KnowledgeEvolution):
    """Keep the first `split_rate` of each layer's channels, and redraw the others between generations."""

    def check_model(self, sim: Simulation) -> None:
        super().check_model(sim)
        try:
            self._slimming(sim).check()
        except ConfigError as error:
            raise ConfigError(
                f'kels cannot cut a slim network from this model: {error.problem} "wels" suits any model.',
                "evolution.name",
            ) from None

    def masks(self, sim: Simulation) -> Masks:
        return self._slimming(sim).masks()

    def results(self, sim: Simulation) -> dict[str, float]:
        slim = self.measure(sim, self.slim(sim))
        return super().results(sim) | {f"slim_{name}": value for name, value in slim.items()}

    def products(self, sim: Simulation) -> dict[str, object]:
        return {"slim.pt": self.slim(sim).cpu().state_dict()}

    def slim(self, sim: Simulation) -> nn.Module:
        """Return the slim network: the kept part of the current model."""
        return self._slimming(sim).slim()

    def _slimming(self, sim: Simulation) -> Slimming:
        return Slimming(sim.model.module, self.inputs(sim), self.split_rate, self.bias_rate)
