from dataclasses import dataclass

from gradwire import Algorithm, Count


@dataclass(frozen=True)
class Twice(Algorithm):
    def round(self, sim):
        group = sim.sample()
        for _ in range(2):
            sim.model.weights.sub_(sim.aggregate(group, sim.gradients(group)), alpha=0.1)


@dataclass(frozen=True)
class Local(Algorithm):
    local_steps: Count = 3

    def round(self, sim):
        group = sim.sample()
        sim.model.weights.sub_(sim.aggregate(group, sim.local_updates(group, 0.1)))


@dataclass(frozen=True)
class StatedLocal(Local):
    def batches_per_round(self, batches):
        return self.local_steps
