"""Plugins with one planted fault each. `caught` is the check that must find it, and words from its reason."""

from dataclasses import dataclass

import torch

from gradwire import Aggregator, Algorithm, Compressor


class Plain(Compressor):
    def encode(self, x, rng):
        return (x.clone(),)

    def decode(self, payload, size, rng):
        return payload[0]


class Scaled(Compressor):
    """Sends a scale and the entries over it."""

    def scale(self, x):
        return x.abs().max().clamp(min=1e-37)

    def encode(self, x, rng):
        return self.scale(x), x / self.scale(x)

    def decode(self, payload, size, rng):
        return payload[0] * payload[1]


class Rounding(Plain):
    unbiased = True

    def encode(self, x, rng):
        step = (x.abs().max() / 8).clamp(min=1e-37)
        return (self.round(x / step, torch.rand(len(x), generator=rng)) * step,)


class RoundsToNearest(Rounding):
    caught = "bias", "unbiased = True"

    def round(self, x, noise):
        return x.round()


class ShrinksByHalfAPercent(Rounding):
    caught = "bias", "unbiased = True"

    def round(self, x, noise):
        return (x + noise).floor() * 0.995


class DividesByZero(Scaled):
    caught = "zeros", "not finite"

    def scale(self, x):
        return x.abs().max()


class Underflows(Plain):
    caught = "tiny entries", "1e-30 the result is all zeros"

    def encode(self, x, rng):
        return (x.sign() * x.square().mean().sqrt().clamp(max=1e30),)


class Overflows(Scaled):
    caught = "huge entries", "1e+30 the result is not finite"

    def scale(self, x):
        return x.square().sum().sqrt().clamp(min=1e-37)


class BreaksItsOwnRange(Plain):
    magnitudes = (1e-4, 1e6)
    caught = "huge entries", "1e+06"

    def encode(self, x, rng):
        return (x.half().float(),)


class NeedsTwoEntries(Plain):
    caught = "one element", "x[1]"

    def encode(self, x, rng):
        return (x + 0 * x[1],)


class ChangesItsInput(Plain):
    caught = "input", "changes its input"

    def encode(self, x, rng):
        return (x.clamp_(-1, 1).clone(),)


class DecodesTwoWays(Plain):
    caught = "decoding", "decode_into"

    def decode_into(self, total, payload, weight, rng):
        total.add_(payload[0])


class SendsBehindTheWire(Plain):
    caught = "decoding", "one payload"

    def encode(self, x, rng):
        self.__dict__["scale"] = x.abs().max()
        return (x.sign(),)

    def decode(self, payload, size, rng):
        return payload[0] * self.scale


class DrawsItsOwnNumbers(Plain):
    caught = "repeats", "only from rng"

    def encode(self, x, rng):
        return (x * (torch.rand(len(x)) < 0.5),)


class Averaging(Aggregator):
    def aggregate(self, group, update, layout, echo=None):
        def send(worker):
            x = self.message(group, worker, update(worker))
            if echo:
                echo(worker, x)
            return x

        return self.finish(group, group.mean(send))

    def message(self, group, worker, x):
        return x

    def finish(self, group, mean):
        return mean


class NeverEchoes(Aggregator):
    caught = "calls", "echo for worker 0 0 times"

    def aggregate(self, group, update, layout, echo=None):
        return group.mean(update)


class ReturnsItsState(Averaging):
    caught = "calls", "memory that is the caller's"

    def finish(self, group, mean):
        return group.state.setdefault("sum", torch.zeros_like(mean)).add_(mean)


class IgnoresWeights(Averaging):
    unbiased = True
    caught = "bias", "weighted mean"

    def message(self, group, worker, x):
        return x * (group.total_weight() / len(group.ids) / group.weight(worker))


class KeepsStateOnSelf(Averaging):
    caught = "resume", "keep nothing on self"

    def finish(self, group, mean):
        self.__dict__["sum"] = self.__dict__.get("sum", 0) + mean
        return self.sum.clone()


class KeepsStateInItsClass(Averaging):
    caught = "resume", "round 4 differs"
    total = 0

    def finish(self, group, mean):
        type(self).total = mean + (self.total if group.round > 1 else 0)
        return self.total.clone()


class SharesAStream(Averaging):
    caught = "worker order", "reverse order"

    def aggregate(self, group, update, layout, echo=None):
        rng = group.rng("mask")
        return super().aggregate(
            group, lambda w: update(w) * torch.rand(layout.size, generator=rng), layout, echo
        )


class CountsItsOwnWorkers(Averaging):
    caught = "process count", "on 3 processes"

    def aggregate(self, group, update, layout, echo=None):
        seen = []
        return super().aggregate(group, lambda w: seen.append(w) or update(w), layout, echo) * len(seen)


@dataclass(frozen=True)
class Descent(Algorithm):
    def round(self, sim):
        group = sim.sample()
        sim.model.weights.sub_(self.direction(sim, group, sim.gradients(group)), alpha=0.1)


class ForgetsItsMomentum(Descent):
    caught = "resume", "round 4 differs"

    def direction(self, sim, group, gradient):
        self.__dict__["velocity"] = 0.9 * self.__dict__.get("velocity", 0) + group.mean(gradient)
        return self.velocity


class TrainsWorkersInTurn(Descent):
    caught = "worker order", "reverse order"

    def direction(self, sim, group, gradient):
        turns = iter(range(len(group.ids)))
        return group.mean(lambda worker: gradient(worker) * next(turns))


class ReadsWhatWorkersLeft(Descent):
    caught = "process count", "on 3 processes"

    def direction(self, sim, group, gradient):
        norms = []
        mean = group.mean(lambda worker: norms.append((g := gradient(worker)).norm()) or g)
        return mean / max(norms)
