"""Learning-rate schedules. Each takes `warmup`, a number of rounds over which the rate first rises linearly."""

import math
from dataclasses import dataclass

from gradwire import BelowOne, ConfigError, Fraction, Positive, Schedule


@dataclass(frozen=True)
class Constant(Schedule):
    """Keep the rate."""

    def factor(self, step: int, length: int) -> float:
        return 1.0


@dataclass(frozen=True)
class Cosine(Schedule):
    """Half a cosine, from the rate towards `final` times it (Loshchilov and Hutter, 2017), without restarts."""

    final: BelowOne = 0.0

    def factor(self, step: int, length: int) -> float:
        return _cosine(1.0, self.final, step / length)


@dataclass(frozen=True)
class Step(Schedule):
    """Multiply the rate by `gamma` after each point of `at`: a round, or below 1 a share of the run."""

    at: tuple[Positive, ...] = (0.5, 0.75)
    gamma: Positive = 0.1

    def check(self) -> None:
        if odd := [point for point in self.at if point > 1 and point != int(point)]:
            raise ConfigError(f"{odd[0]} is neither a round nor a share of the run.", "at")

    def factor(self, step: int, length: int) -> float:
        done, rounds = self.warmup + step, self.warmup + length
        return self.gamma ** sum(
            done >= (round(point * rounds, 6) if point < 1 else point) for point in self.at
        )


@dataclass(frozen=True)
class OneCycle(Schedule):
    """Rise to the rate and fall again (Smith and Topin, 2019): torch's OneCycleLR, with constant momentum."""

    peak_at: BelowOne = 0.3  # as a share of the run
    initial: Fraction = 0.04  # the first and the last factor
    final: BelowOne = 4e-6

    def factor(self, step: int, length: int) -> float:
        peak = max(self.peak_at * length - 1, 0)
        if step < peak:
            return _cosine(self.initial, 1.0, step / peak)
        return _cosine(1.0, self.final, (step - peak) / (length - 1 - peak)) if step > peak else 1.0


def _cosine(start: float, end: float, share: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * share)) / 2
