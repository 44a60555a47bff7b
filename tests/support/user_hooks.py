"""Hooks as a user would write them, with public names alone."""

import math
from dataclasses import dataclass

from gradwire import BelowOne, Count, Hook, NonNegative


@dataclass(frozen=True)
class EarlyStopping(Hook):
    """Stop once the test loss has not fallen by `least` in `patience` evaluations."""

    reads_model = False

    patience: Count = 2
    least: NonNegative = 0.0

    def after_evaluation(self, sim, rows):
        state, loss = sim.state_of(self), rows["eval"]["cross_entropy_loss"][0]
        if loss < state.get("best", math.inf) - self.least:
            state.update(best=loss, waited=0)
        else:
            state["waited"] += 1
        if state["waited"] >= self.patience:
            sim.stop()


@dataclass(frozen=True)
class EMA(Hook):
    """Evaluate a moving average of the weights, and save it."""

    decay: BelowOne = 0.5

    def after_round(self, sim, rows):
        average = sim.state_of(self).setdefault("average", sim.model.weights.clone())
        average.lerp_(sim.model.weights, 1 - self.decay)
        rows["train"]["ema_distance"] = [float((average - sim.model.weights).norm())]

    def before_evaluation(self, sim):
        state = sim.state_of(self)
        state["weights"] = sim.model.weights.clone()
        sim.model.weights.copy_(state["average"])

    def after_evaluation(self, sim, rows):
        sim.model.weights.copy_(sim.state_of(self).pop("weights"))

    def products(self, sim):
        return {"ema.pt": sim.state_of(self)["average"]}
