"""`sweep.json`: the runs that a sweep asks for, so that a report can show those that have not started."""

import json
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from gradwire.errors import StorageError
from gradwire.storage import files

NAME = "sweep.json"


def write(out: Path, configs: Mapping[str, Mapping[str, Any]]) -> None:
    """Each run's config, by the name of its folder."""
    # The tasks of a job array all write this at once, so each does it under a name of its own.
    own = out / f".{uuid.uuid4().hex}.json"
    files.replace(own, json.dumps({"format_version": files.FORMAT_VERSION, "runs": configs}).encode())
    with files.writing(out / NAME):
        os.replace(own, out / NAME)


def check_version(folder: Path) -> None:
    """Refuse a later release's sweep, whatever else its file holds. One that is damaged can be written anew."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        files.check_version(json.loads((folder / NAME).read_bytes())["format_version"], folder / NAME)


def read(folder: Path) -> dict[str, dict[str, Any]]:
    """What `write` was given, or nothing if the folder is not a sweep's."""
    try:
        content = json.loads((folder / NAME).read_bytes())
        files.check_version(content["format_version"], folder / NAME)
        runs = dict(content["runs"])
        if any(Path(name).name != name or not isinstance(config, dict) for name, config in runs.items()):
            raise ValueError
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, KeyError):
        raise StorageError(f"{folder / NAME} is damaged, or was not written by gradwire.") from None
    return runs
