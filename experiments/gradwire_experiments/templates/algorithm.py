"""SGD with momentum: a starting point. Cite your paper here, as (Author et al., year)."""

from dataclasses import dataclass

from gradwire import Algorithm, BelowOne, Positive, Round


@dataclass(frozen=True)
class Template(Algorithm):
    """Each worker sends one batch's gradient, and the server steps along their moving sum."""

    lr: Positive = 0.02  # each field is a key of the config
    momentum: BelowOne = 0.9

    def round(self, sim: Round) -> None:
        """This is the server's code. Keep its state in `sim.state`, and the workers' in `group.local`."""
        group = sim.sample()
        gradient = sim.aggregate(group, sim.gradients(group))  # through the run's aggregator
        velocity = sim.state.setdefault("velocity", sim.model.layout.zeros())
        sim.model.weights.sub_(velocity.mul_(self.momentum).add_(gradient), alpha=self.lr)
        sim.log("lr", self.lr)
