"""The runs that `--where` keeps, and the keys that `--tune` names."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gradwire.config import registry
from gradwire.errors import ConfigError, suggest
from gradwire_experiments.report.methods import LEARNING_RATES
from gradwire_experiments.report.runs import Run
from gradwire_experiments.results import labels
from gradwire_experiments.results.finding import find
from gradwire_experiments.results.labels import short, shown, some
from gradwire_experiments.results.stored_configs import completed, merged


def selected(folders: Sequence[Path], conditions: Sequence[str]) -> set[Path]:
    """Find the runs whose configs meet every `KEY=VALUE`. Of several values for one key, any will do."""
    wanted: dict[str, list[str]] = {}
    runs = list(find(folders, ()))
    defaults = merged(run.defaults for run in runs)
    tables = {run.folder: dict(labels.flatten(completed(run.config, defaults))) for run in runs}
    flat = list(tables.values())
    for condition in conditions:
        key, equals, value = (part.strip() for part in condition.partition("="))
        if not (key and equals):
            raise ConfigError(f'expected KEY=VALUE, such as workers=16, not "{condition}".', "--where")
        wanted.setdefault(_known(key, flat, "--where"), []).append(value.strip("\"'"))
    kept = {
        folder
        for folder, table in tables.items()
        if all(any(_same(table.get(key), text) for text in texts) for key, texts in wanted.items())
    }
    if not kept:
        there = (f"{key} is {some({shown(t.get(key)): 0 for t in flat})}" for key in wanted)
        raise ConfigError(f"no run meets this. In these runs, {'; '.join(there)}.", "--where")
    return kept


def _same(value: Any, text: str) -> bool:
    try:
        return bool(type(value) in (int, float) and value == float(text)) or shown(value) == text
    except ValueError:
        return False


def _known(key: str, tables: Sequence[Mapping[str, Any]], option: str) -> str:
    keys = {name for table in tables for name in table}
    if found := registry.match(key, keys) or registry.match(f"{key}.name", keys):
        return found
    ends = [name for name in keys if short(name) == key]
    raise ConfigError(f'no run has the key "{key}". {suggest(key, ends or keys)}', option)


def tuned_keys(runs: Sequence[Run], tune: Sequence[str]) -> Sequence[str]:
    """Return the keys whose best value is chosen for each method."""
    if not tune or [key.lower() for key in tune] == ["none"]:
        return () if tune else LEARNING_RATES
    flat = [dict(labels.flatten(run.config)) for run in runs]
    keys = list(dict.fromkeys(_known(key, flat, "--tune") for key in tune))
    if refused := [
        key for key in keys if key == "seed" or key in ("algorithm.name", "aggregator.name", "data.name")
    ]:
        raise ConfigError(f'"{refused[0]}" is not something that a method may be tuned by.', "--tune")
    return keys
