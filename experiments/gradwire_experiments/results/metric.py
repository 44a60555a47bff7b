"""A column of the `eval` table, as `--metric`, `--best` and `--target` choose it."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal, Self

from gradwire.config.options import convert
from gradwire.errors import ConfigError, suggest
from gradwire_experiments.results.labels import printable

_TITLES = {"top1_accuracy": "accuracy", "top5_accuracy": "top-5 accuracy", "cross_entropy_loss": "loss"}
_ROUNDING = 2e-7  # of a float32 mean: 80 of 100 is 80%, however it was rounded


@dataclass(frozen=True)
class Metric:
    """Its name, and whether more of it is better."""

    name: str
    rises: bool

    @classmethod
    def named(cls, name: str, best: str | None = None, known: Collection[str] | None = None) -> Self:
        """One of the `known` columns. Only an accuracy or a loss can do without `best`."""
        if known is not None and name not in known:
            raise ConfigError(f'no run has an evaluation of "{name}". {suggest(name, known)}', "--metric")
        if best is not None:
            return cls(name, convert("--best", Literal["max", "min"], best) == "max")
        if ("loss" in name) == ("accuracy" in name and not name.endswith("_std")):
            raise ConfigError(f'is more "{name}" better, or less? Add --best max or --best min.', "--metric")
        return cls(name, "loss" not in name)

    @property
    def percent(self) -> bool:
        """Whether it is a fraction that is shown as a percentage."""
        return "accuracy" in self.name

    @property
    def sign(self) -> int:
        """The factor that makes more of it better."""
        return 1 if self.rises else -1

    @property
    def title(self) -> str:
        """For a heading or an axis."""
        own = self.name.removeprefix("validation_")
        return printable(f"{'Test' if own == self.name else 'Validation'} {_TITLES.get(own, own)}")

    def show(self, value: float) -> str:
        """With as many digits as a paper would print."""
        return f"{value:.2%}" if self.percent else f"{value:#.4g}".removesuffix(".")

    def target(self, text: str) -> float:
        """The value that "0.8" or "80%" stands for."""
        try:
            value = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
        except ValueError:
            value = math.nan
        if not math.isfinite(value) or (self.percent and not 0 <= value <= 1):
            example = "0.8 or 80%" if self.percent else "0.5"
            raise ConfigError(
                f'expected a value of {self.name}, such as {example}, not "{text}".', "--target"
            )
        return value

    def meets(self, values: Any, target: float) -> Any:
        """Which of these values are good enough."""
        return self.sign * (values - target) >= -_ROUNDING * abs(target)
