"""Profiles and plans as JSON files, which say what they are and in which format."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from gradwire.config.text import read_text
from gradwire.errors import ConfigError
from gradwire.storage import files

FORMAT_VERSION = 1  # of profiles and plans

T = TypeVar("T")


def dumps(kind: str, fields: dict[str, Any], indent: int | None = None) -> str:
    """Write the fields of a "plan" or a "profile" as JSON."""
    return json.dumps(
        {"format": f"gradwire {kind}", "format_version": FORMAT_VERSION, **fields}, indent=indent
    )


def loads(kind: str, cls: type[T], text: str, path: Path) -> T:
    """Read the dataclass `cls` from the text of the file at `path`."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not a {kind} from `gradwire plan`, or is damaged: {error}.") from None
    found = fields.get("format") if isinstance(fields, dict) else None
    if found != f"gradwire {kind}":
        what = f"a {found}, not a {kind}" if str(found).startswith("gradwire") else f"not a {kind}"
        raise ConfigError(f"{path} is {what} from `gradwire plan`.")
    if (version := fields.get("format_version")) != FORMAT_VERSION:
        raise ConfigError(
            f"{path} has format version {version}, and this gradwire reads version {FORMAT_VERSION}. Upgrade gradwire."
        )
    try:
        return TypeAdapter(cls).validate_python(fields)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        problem = first["msg"].removeprefix("Value error, ")
        raise ConfigError(f"{path} is damaged: {f'{place}: ' * bool(place)}{problem}.") from None


def check_replaceable(kind: str, path: Path) -> None:
    """Refuse to overwrite anything but an earlier file of this kind, such as a cluster or a model."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    with suppress(ConfigError):
        if f'"gradwire {kind}"' in read_text(path)[:100]:
            return
    raise ConfigError(f"{path} holds something other than a {kind}. Choose another file.")


def write(path: Path, text: str) -> None:
    """Save a plan's or a profile's text."""
    with files.creating(path):
        files.replace(path, f"{text}\n".encode())
