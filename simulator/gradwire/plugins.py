"""What an algorithm's author writes: a compressor, an aggregator, an algorithm, an attack or a schedule.

Plugins are frozen dataclasses. Their fields are their config keys, and they keep no state on `self`:
the server's state lives in `group.state` and the workers' in `group.local`, where checkpoints find it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeVar, cast

import torch
from torch import Generator, Tensor

from gradwire import registry
from gradwire.codec import Codec
from gradwire.errors import ConfigError
from gradwire.layout import Layout
from gradwire.options import Count, Natural, Plugin, option_types, split_name

if TYPE_CHECKING:
    from gradwire.data.examples import Batch
    from gradwire.group import Group
    from gradwire.settings import Settings
    from gradwire.simulation import Simulation

T = TypeVar("T")
PerWorker = Callable[[int], T]  # worker id -> value; runs as that worker, on its clock
Payload = tuple[Tensor, ...]  # its bytes are its size on the wire
Echo = Callable[[int, Tensor], None]  # (worker, what its message decodes to); called as that worker


@dataclass(frozen=True)
class Footprint:
    """Vectors of the model's size for each worker. It only informs the estimate of whether a run fits."""

    kept: float = 0  # from round to round, in `group.local`
    held: float = 0  # during a round, by the worker's own process: `group.run`
    gathered: float = 0  # during a round, by every process: `group.gather`


@dataclass(frozen=True)
class Aggregator(Plugin, ABC):
    """Estimates the weighted mean of the workers' updates."""

    kinds: ClassVar[tuple[str, ...]] = ("aggregator", "compressor")
    unbiased: ClassVar[bool] = False  # the estimate's expectation is the exact mean
    magnitudes: ClassVar[tuple[float, float]] = (0.0, math.inf)  # the nonzero entries that it can carry
    private: ClassVar[bool] = False  # it promises differential privacy, so nothing else may leave a worker

    @abstractmethod
    def aggregate(
        self, group: "Group", update: PerWorker[Tensor], layout: Layout, echo: Echo | None = None
    ) -> Tensor:
        """The estimate, as a new vector. Calls `update`, and `echo` if given, once for each worker.

        What `update` returns is valid until its next call, and is not the aggregator's to change.
        """

    @property
    def layerwise(self) -> bool:
        """Whether it can send a layer before it has seen the others, and so overlap with the backward pass."""
        return False

    def footprint(self) -> Footprint:
        """The memory that it needs for each worker, without that of an aggregator within it."""
        return Footprint()

    def check_with(self, settings: "Settings") -> None:
        """Raise `ConfigError` if this makes no sense with the run's algorithm, cohort or other settings."""

    @classmethod
    def build(cls, value: Any) -> Self:
        """As for any plugin; the key `feedback` wraps the result in the rule that it names."""
        if isinstance(value, cls):
            return value
        name, table = split_name(value)
        key = registry.match("feedback", table) if cls is Aggregator else None
        feedback = table.pop(key) if key else "none"
        try:
            inner = super().build({"name": name, **table})
        except ConfigError as error:
            if cls is Aggregator and error.key in table and registry.misspells(error.key, "feedback"):
                raise ConfigError(f'{name} has no such option. Did you mean "feedback"?', error.key) from None
            raise
        try:
            rule, options = split_name(feedback)
            if rule.lower() == "none":
                return inner
            return cast(Self, Feedback.build({"name": rule, **options, "inner": inner}))
        except ConfigError as error:
            if error.key in option_types(type(inner)):  # the rule objects to an option of what it wraps
                raise
            raise (ConfigError(error.problem) if error.key in ("name", "inner") else error).within(
                "feedback"
            ) from None


@dataclass(frozen=True)
class Compressor(Aggregator):
    """Turns one worker's vector into a payload and back. As an aggregator, it averages what is decoded."""

    kinds: ClassVar[tuple[str, ...]] = ("compressor",)
    # The payload is one tensor, and payloads add up as they are: an all-reduce, not an all-gather.
    # All workers then get the same `rng`, so that they agree on what each position means.
    summable: ClassVar[bool] = False

    per_layer: bool = field(default=False, kw_only=True)  # compress each tensor of the model on its own

    @property
    def layerwise(self) -> bool:
        return self.per_layer

    @abstractmethod
    def encode(self, x: Tensor, rng: Generator) -> Payload:
        """The message for the flat float32 vector `x`, which must be left as it is."""

    @abstractmethod
    def decode(self, payload: Payload, size: int, rng: Generator) -> Tensor:
        """The float32 vector that a message stands for. `rng` starts as `encode`'s did."""

    def decode_into(self, total: Tensor, payload: Payload, weight: int, rng: Generator) -> None:
        """Add `weight` times the decoded vector to the float64 `total`. Override it to be faster."""
        total.add_(self.decode(payload, len(total), rng), alpha=weight)

    def aggregate(
        self, group: "Group", update: PerWorker[Tensor], layout: Layout, echo: Echo | None = None
    ) -> Tensor:
        codec = Codec(self, group, layout)
        send = codec.sender(update, echo)
        if not self.summable:
            return group.mean(send, codec)
        shapes: list[torch.Size] = []  # of the layers' payloads, which travel end to end in one all-reduce

        def joined(worker: int) -> Tensor:
            payload = send(worker)
            shapes[:] = [part.shape for part in payload]
            return (
                torch.cat([part.reshape(-1) for part in payload])
                if len(payload) > 1
                else payload[0].reshape(-1)
            )

        mean = group.mean(joined)
        if not shapes:  # this process has no worker
            shapes = [part.shape for part in codec.encode(None, layout.zeros())]
        parts = mean.split([shape.numel() for shape in shapes])
        return codec(None, tuple(part.view(shape) for part, shape in zip(parts, shapes, strict=True)))


@dataclass(frozen=True)
class Feedback(Aggregator):
    """Wraps an aggregator and makes up for its error. A config selects it with the key `feedback`."""

    kinds: ClassVar[tuple[str, ...]] = ("feedback",)

    inner: Aggregator

    @property
    def layerwise(self) -> bool:
        return self.inner.layerwise

    def footprint(self) -> Footprint:
        return Footprint(kept=1)

    def table(self) -> dict[str, Any]:
        rule = super().table()
        inner = rule.pop("inner")
        if "feedback" in inner:
            raise ConfigError("one feedback rule cannot wrap another.", "feedback")
        return {**inner, "feedback": rule if len(option_types(type(self))) > 1 else rule["name"]}


@dataclass(frozen=True)
class Algorithm(Plugin, ABC):
    """One round of training: who takes part, what they compute and how the model moves."""

    kinds: ClassVar[tuple[str, ...]] = ("algorithm",)
    sends: ClassVar[Literal["gradients", "steps"]] = "gradients"  # or what local steps did to the weights
    extra_vectors: ClassVar[int] = 0  # dense vectors that travel each way beside the model and the update
    decentralised: ClassVar[bool] = False  # there is no server, so the workers are never sent its model

    @abstractmethod
    def round(self, sim: "Simulation") -> None:
        """Run round `sim.round`. Every process calls this, and must do the same in it."""

    def check_with(self, settings: "Settings") -> None:
        """Raise `ConfigError` if this makes no sense with the run's aggregator, cohort or other settings."""

    def footprint(self) -> Footprint:
        """The memory that it needs for each worker."""
        return Footprint()

    def batches_per_round(self, batches: int) -> int:
        """How many batches a worker trains on in a round, if its examples make `batches` of them.

        By default that is the algorithm's own `local_steps`, if it has one, and otherwise 1.
        """
        steps = getattr(self, "local_steps", None)
        return steps if isinstance(steps, int) else 1

    def rounds_per_epoch(self, batches: int, settings: "Settings") -> float:
        """The rounds that train on as many examples as all the workers hold."""
        return batches * settings.workers / (self.batches_per_round(batches) * settings.cohort_size)


@dataclass(frozen=True)
class Attack(Plugin):
    """What faulty workers do. They are the first `workers` of the population."""

    kinds: ClassVar[tuple[str, ...]] = ("attack",)

    workers: Count = field(default=1, kw_only=True)

    def is_faulty(self, worker: int) -> bool:
        """Whether this worker attacks."""
        return worker < self.workers

    def poison(self, batch: "Batch", classes: int | None) -> "Batch":
        """The batch that a faulty worker trains on."""
        return batch

    def corrupt(self, group: "Group", update: PerWorker[Tensor]) -> PerWorker[Tensor]:
        """What each worker, honest or not, hands to the aggregator."""
        return update

    def footprint(self) -> Footprint:
        """The memory that it needs for each worker."""
        return Footprint()

    def check_with(self, settings: "Settings") -> None:
        """Raise `ConfigError` if this does not fit the run's other settings."""
        if self.workers >= settings.workers:
            raise ConfigError(
                f"is {self.workers}, which leaves none of the {settings.workers} honest.", "workers"
            )


@dataclass(frozen=True)
class Schedule(Plugin, ABC):
    """A factor on the learning rate for each round, after a linear warm-up of `warmup` rounds."""

    kinds: ClassVar[tuple[str, ...]] = ("schedule",)

    warmup: Natural = field(default=0, kw_only=True)
    length: Count | None = field(
        default=None, kw_only=True
    )  # in rounds, with the warm-up. Default: the run's

    @abstractmethod
    def factor(self, step: int, length: int) -> float:
        """The factor for `step`, counted from 0, of the `length` rounds that follow the warm-up."""

    def __call__(self, sim: "Simulation") -> float:
        """The factor for the current round. Each generation starts anew."""
        return self.in_round(
            (sim.round - 1) % sim.horizon + 1 if sim.settings.evolution else sim.round, sim.horizon
        )

    def in_round(self, round: int, horizon: int) -> float:
        """The factor for a round, from 1, in a run of `horizon` rounds. Past its length it stays at the last."""
        if round <= self.warmup:
            return round / self.warmup
        # A subclass may have a `length` of its own, which means something else.
        stated = (
            self.__dataclass_fields__["length"] is Schedule.__dataclass_fields__["length"] and self.length
        )
        length = max((stated or horizon) - self.warmup, 1)
        return self.factor(min(round - self.warmup, length) - 1, length)
