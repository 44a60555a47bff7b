"""Changing a config's table by dotted keys: `aggregator.rank=4`."""

import copy
import itertools
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gradwire import registry
from gradwire.errors import ConfigError
from gradwire_experiments.config_files import DEEPEST

Overrides = Iterable[str] | Mapping[str, Any]

# Keys that say the same thing in two ways: setting one removes the other from the file's table.
_RIVALS = [
    ("rounds", "epochs"),
    ("local_steps", "local_epochs"),
    ("k", "ratio"),
    ("seconds_per_batch", "flops_per_second"),
    *itertools.combinations(("stages", "memory", "cuts", "plan"), 2),
]
# Keys that belong to the table and not to the plugin that it names, so they outlast a change of name.
_COMMON = {
    "aggregator": ("feedback",),
    "attack": ("workers",),
    "data": ("path", "partition", "subset", "test_subset", "validation"),
    "model": ("weights", "normalisation", "head", "freeze", "unfreeze_after", "sync_batchnorm"),
    "schedule": ("warmup",),
}


def parse(overrides: Overrides) -> dict[str, Any]:
    """Values by dotted key. A value is read as TOML, or else as text."""
    if isinstance(overrides, Mapping):
        return dict(overrides)
    parsed = {}
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not (key and equals and text):
            raise ConfigError(f'"{override}" is not of the form key=value. Write no spaces around the "=".')
        parsed[key] = _value(key, text)
    return parsed


def apply(table: Mapping[str, Any], overrides: Overrides) -> dict[str, Any]:
    """A changed copy of the table. Names change first, so the order of the overrides does not matter."""
    changed, changes = dict(_copied(table)), parse(overrides)
    paths = {key: key.split(".") for key in changes}
    for key in sorted(changes, key=lambda key: len(paths[key]) - 0.5 * (paths[key][-1].lower() == "name")):
        if not all(paths[key]) or len(paths[key]) > DEEPEST:
            raise ConfigError(f'"{key}" is not a key.')
        parent, (*tables, last) = changed, paths[key]
        for depth, name in enumerate(tables, 1):
            name = registry.match(name, parent) or name
            inner = parent.setdefault(name, {})
            if isinstance(inner, str):
                inner = parent[name] = _spelt_out(name, inner)
            elif hasattr(inner, "table"):
                inner = parent[name] = inner.table()
            elif not isinstance(inner, dict):
                raise ConfigError(f"is not a table, so it has no key {last!r}.", ".".join(tables[:depth]))
            parent = inner
        for rival in _rivals(last):
            if not registry.match(".".join([*tables, rival]), changes):
                parent.pop(registry.match(rival, parent) or rival, None)
        _set(parent, tables[-1] if tables else "", last, changes[key])
    return changed


def dropped(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The dotted keys and values that `apply` took out of `old` to make `new`, with nothing in their place."""
    for key, value in old.items():
        value = value.table() if hasattr(value, "table") else value
        if (own := registry.match(key, new)) is None:
            if not any(registry.match(rival, new) for rival in _rivals(key)):
                yield f"{prefix}{key}", value
        elif isinstance(value, Mapping):
            inner = _spelt_out(key, new[own]) if isinstance(new[own], str) else new[own]
            if isinstance(inner, Mapping) and str(new[own]).lower() != "none":
                yield from dropped(value, inner, f"{prefix}{key}.")


def _rivals(key: str) -> list[str]:
    return [pair[pair[0] == own] for pair in _RIVALS if (own := registry.match(key, pair))]


def _spelt_out(key: str, text: str) -> dict[str, Any]:
    """The table that this text is short for."""
    return {"plan" if key.lower() == "pipeline" else "name": text}


def _set(table: dict[str, Any], table_name: str, key: str, value: Any) -> None:
    key = registry.match(key, table) or key
    old = table.get(key)
    if key.lower() == "name" and old is not None and not registry.match(str(value), [str(old)]):
        for other in list(table):
            if not registry.match(other, _COMMON.get(table_name.lower(), ())):
                del table[other]
    if (
        isinstance(old, dict)
        and isinstance(value, str)
        and value.lower() != "none"
        and registry.match("name", old)
    ):
        _set(old, key, "name", value)
    elif isinstance(old, dict | str) and isinstance(value, Mapping) and not registry.match("name", value):
        table[key] = apply({"name": old} if isinstance(old, str) else old, value)
    else:
        table[key] = _copied(value)


def _copied(value: Any) -> Any:
    return (
        {key: _copied(item) for key, item in value.items()}
        if isinstance(value, Mapping)
        else copy.copy(value)
    )


def _value(key: str, text: str) -> Any:
    spellings = [
        text,
        text.lower() if text.lower() in ("true", "false") else re.sub(r"^([-+]?)\.", r"\g<1>0.", text),
    ]
    if nested := text[0] in "{[":  # a shell may have taken the quotes from the text in it
        spellings.append(re.sub(r"(?<=[=\[,])([^=\[\]{},\"']+)(?=[,\]}])", _quoted, text))
    for spelling in spellings:
        try:
            value = tomllib.loads(f"value = {spelling}")["value"]
        except (ValueError, RecursionError):
            continue
        if isinstance(value, str | int | float | list | dict) and (
            nested or "#" not in text or text[0] in "\"'"
        ):
            return value
    if nested:
        raise ConfigError(
            f"cannot read {text[:200]!r} as a TOML table or list. Put the whole override in single quotes.",
            key,
        )
    return text


def _quoted(word: re.Match[str]) -> str:
    text = word[1].strip()
    return text if not text or not isinstance(_value("", text), str) else f"'{text}'"
