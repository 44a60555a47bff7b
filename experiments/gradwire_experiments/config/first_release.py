"""How the first release read overrides, so that the command that started a run or a sweep there continues it.

It reset a table's keys when its name changed, and it took no learning rate from an optimizer.
This is part of a stored format: it does not follow changes to `overrides.py`.
"""

from collections.abc import Mapping
from typing import Any

from gradwire.config import registry
from gradwire.config.options import Options
from gradwire.errors import ConfigError
from gradwire_experiments.config.overrides import copied, in_order, spelt_out
from gradwire_experiments.config.schema import CONFIG, Schema, schema_of

_RIVALS = Schema(
    {},
    (
        ("rounds", "epochs"),
        ("local_steps", "local_epochs"),
        ("k", "ratio"),
        ("seconds_per_batch", "flops_per_second"),
        ("stages", "memory", "cuts", "plan"),
    ),
)
_KEPT_WHEN_RENAMED = {
    "aggregator": ("feedback",),
    "attack": ("workers",),
    "data": ("path", "partition", "subset", "test_subset", "validation"),
    "model": ("weights", "normalisation", "head", "freeze", "unfreeze_after", "sync_batchnorm"),
    "schedule": ("warmup",),
}


def apply(table: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a changed copy of a config's table, with the first release's learning rates written out."""
    changed = _changed(table, changes)
    algorithm = _inner_table(changed, "algorithm")
    keys = schema_of(schema_of(CONFIG, {}).key("algorithm"), algorithm).keys
    for rate in ("lr", "server_lr"):
        if rate in keys and keys[rate].default is not None and not registry.match(rate, algorithm):
            algorithm[rate] = keys[rate].default
    return changed


def _changed(table: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    changed: dict[str, Any] = copied(table)
    for key, (*tables, last) in in_order(changes):
        parent = changed
        for name in tables:
            parent = _inner_table(parent, name)
        for rival in _RIVALS.rivals_of(last):
            if not registry.match(".".join([*tables, rival]), changes):
                parent.pop(registry.match(rival, parent) or rival, None)
        _set(parent, tables[-1] if tables else "", last, changes[key])
    return changed


def _inner_table(parent: dict[str, Any], key: str) -> dict[str, Any]:
    key = registry.match(key, parent) or key
    inner: dict[str, Any] | object = parent.setdefault(key, {})
    if isinstance(inner, str):
        inner = parent[key] = spelt_out(key, inner)
    elif isinstance(inner, Options):
        stated = inner.stated_keys()
        inner = parent[key] = {name: value for name, value in inner.table().items() if stated.get(name, True)}
    elif not isinstance(inner, dict):
        raise ConfigError("is not a table.", key)
    return inner


def _set(table: dict[str, Any], table_name: str, key: str, value: Any) -> None:
    key = registry.match(key, table) or key
    old = table.get(key)
    if key.lower() == "name" and old is not None and not registry.match(str(value), [str(old)]):
        for other in list(table):
            if not registry.match(other, _KEPT_WHEN_RENAMED.get(table_name.lower(), ())):
                del table[other]
    is_a_name = isinstance(value, str) and value.lower() != "none"
    if isinstance(old, dict) and is_a_name and registry.match("name", old):
        _set(old, key, "name", value)
    elif isinstance(old, dict | str) and isinstance(value, Mapping) and not registry.match("name", value):
        table[key] = _changed({"name": old} if isinstance(old, str) else old, value)
    else:
        table[key] = copied(value)
