"""A run's config: the engine's settings, and what the runner adds to them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from gradwire.config import registry
from gradwire.config.functions import absolute, load_function
from gradwire.config.options import Natural, Options, option_types
from gradwire.config.units import Seconds
from gradwire.data import Source
from gradwire.errors import ConfigError, UnknownOption
from gradwire.models import Model
from gradwire.pipeline.settings import Pipeline
from gradwire.settings.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    """Everything that a config file can say. docs/config.md describes each key."""

    eval_every: Natural | None = None
    checkpoint_every: Seconds | Natural = field(default_factory=lambda: Seconds("3 min"))
    transport: Literal["auto", "mpi", "torch"] = "auto"
    timeout: Seconds = field(default_factory=lambda: Seconds("10 min"))
    allow_changed_files: bool = False
    loss: str | None = None
    metrics: str | None = None
    data: Source = field(default_factory=lambda: Source.build("digits"))
    model: Model = field(default_factory=Model)
    pipeline: Pipeline | None = None

    def check(self) -> None:
        super().check()
        if self.keep_best and self.eval_every == 0:
            raise ConfigError("chooses among the evaluations, and eval_every = 0 makes none.", "keep_best")
        if self.pipeline:
            try:
                self.pipeline.check_with(self, self.model)
            except ConfigError as error:
                raise error.within("pipeline") from None
        for key in ("loss", "metrics"):
            if reference := getattr(self, key):
                try:
                    load_function(reference)
                except ConfigError as error:
                    raise ConfigError(error.problem, key) from None
                object.__setattr__(self, key, absolute(reference))

    @classmethod
    def from_keys(cls, table: Mapping[str, Any], subject: str) -> Self:
        """Build the config. Suggest the right table for a misplaced key, and refuse `data.path` without a name."""
        data = table.get(registry.match("data", table) or "data")
        if isinstance(data, Mapping) and registry.match("path", data) and not registry.match("name", data):
            raise ConfigError(
                'is missing: say what data.path holds, such as "cifar10" or "npz".', "data.name"
            )
        for key in table:
            if registry.match(key, option_types(cls)):
                continue
            if key.lower() == "sweep":
                raise ConfigError("this is a sweep file. Run it with `gradwire sweep`.", key)
            default = cls()
            for name in option_types(cls):
                inner = getattr(default, name)
                if isinstance(inner, Options) and (own := registry.match(key, option_types(type(inner)))):
                    raise UnknownOption(f'there is no such option. Did you mean "{name}.{own}"?', key)
        return super().from_keys(table, subject)
