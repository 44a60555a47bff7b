"""A frozen backbone in a simulation: its cached features, its cost, and the round in which it is unfrozen."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from torch import Tensor, nn

from gradwire.data.examples import spread
from gradwire.devices import tuned
from gradwire.errors import ConfigError
from gradwire.launcher import warn
from gradwire.models import Model
from gradwire.models.pretrained.freezing import freeze, frozen_head, unfreeze
from gradwire.plugins.attack import Attack
from gradwire.randomness import keyed_torch
from gradwire.timing.flops import profile_model
from gradwire.timing.profile import ModelProfile
from gradwire.transfer import features

if TYPE_CHECKING:
    from gradwire.simulation import Simulation

_MOST_FEATURE_BYTES = 4 * 2**30  # in each process. Not a share of the memory, which differs between machines


class Backbone:
    """Whether it is frozen follows from the round alone, so a checkpoint need hold nothing about it.

    A model that will be unfrozen is so until its first round, which lets a run's checks and estimates see it
    at its largest. `profile` covers both phases.
    """

    def __init__(self, sim: "Simulation", head: str, unfreeze_after: float | None) -> None:
        self._sim, self._name, self._data = sim, head, sim.dispatcher.data
        self._module, self._head = sim.model.module, sim.model.module.get_submodule(head)
        inputs, _ = self._data.train.batch(spread(len(self._data.train), 2))
        with keyed_torch("profile"):
            trial = features.trial(sim.dispatcher, self._head, inputs)
        if trial is None:
            raise ConfigError(
                f'the model does not call its layer "{head}". Name another.', "model.head.replaces"
            )
        self._caches = trial.suffices and self._can_cache(trial.features)
        self.profile = self._frozen_profile(trial.features, len(inputs))
        self.last_round = math.inf
        if unfreeze_after is not None:
            if sim.settings.personal or sim.settings.evolution:
                other = "personal" if sim.settings.personal else "evolution"
                raise ConfigError(f'cannot be given together with "{other}".', "model.unfreeze_after")
            self.last_round = rounds = max(math.ceil(round(unfreeze_after * sim.rounds_per_epoch, 6)), 1)
            if rounds >= sim.rounds:
                warn(
                    f"model.unfreeze_after: falls after round {rounds:,}, and the run ends with round "
                    f"{sim.rounds:,}. The backbone stays frozen unless the run is extended."
                )
            self._set(frozen=False)
            whole = profile_model(self._module, sim.model.layout, inputs)
            self.profile = replace(whole, frozen=self.profile, frozen_rounds=rounds)

    @classmethod
    def of(cls, sim: "Simulation", model: Model | nn.Module) -> Self | None:
        """The backbone of the simulation's model, which was made from `model`, if it has a frozen one."""
        head = frozen_head(sim.model.module)
        return cls(sim, head, model.unfreeze_after if isinstance(model, Model) else None) if head else None

    def before_round(self) -> None:
        """Get ready for the next round. Optimizers and residuals of the head alone mean nothing afterwards."""
        if self._sim.round == self.last_round:
            self._sim.reset_state()
        self.enter(self._sim.round + 1)

    def enter(self, round: int) -> None:
        """Put the model as it is in this round. Every process calls this, before it trains or evaluates."""
        dispatcher, frozen = self._sim.dispatcher, round <= self.last_round
        if frozen != bool(frozen_head(self._module)):
            self._set(frozen)
        if frozen and self._caches and dispatcher.head is None:
            with tuned(dispatcher.device, self._sim.settings.threads):
                dispatcher.data, dispatcher.head = features.computed(dispatcher, self._head), self._head

    def _set(self, frozen: bool) -> None:
        dispatcher = self._sim.dispatcher
        if frozen:
            freeze(self._module, self._name)
        else:
            unfreeze(self._module)
        dispatcher.data, dispatcher.head = self._data, None
        dispatcher.flatten()
        self._sim.follow_model()

    def _can_cache(self, sample: Tensor) -> bool:
        data, attack = self._data, self._sim.settings.attack
        poisons = attack is not None and type(attack).poison is not Attack.poison  # it may change the inputs
        examples = sum(len(split) for split in (data.train, data.test, data.validation) if split is not None)
        return (
            not (data.train.augments or poisons) and 4 * sample[0].numel() * examples <= _MOST_FEATURE_BYTES
        )

    def _frozen_profile(self, sample: Tensor, examples: int) -> ModelProfile:
        """The backward pass ends at the head. With cached features, the forward pass starts there."""
        layout, whole = self._sim.model.layout, self._sim.profile
        names = tuple(name.removeprefix(f"{self._name}.") for name in layout.names)
        head = profile_model(self._head, replace(layout, names=names), sample.float())
        flops = head.forward_flops * len(sample) // examples
        forward = flops if self._caches else whole.forward_flops
        return replace(whole, forward_flops=forward, backward_flops=2 * flops, ready=head.ready)
