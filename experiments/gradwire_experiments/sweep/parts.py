"""Sharing a sweep among jobs that do not know of each other, such as the tasks of a Slurm array."""

import os
from contextlib import suppress

from gradwire.errors import ConfigError


def part_of(text: str | None) -> tuple[int, int]:
    """Give this job's part, from 1, and the number of parts: from the text `K/N`, or else from Slurm's job array."""
    if text is not None:
        own, _, count = (word.strip() for word in text.partition("/"))
        if not (own.isdecimal() and count.isdecimal() and len(text) < 20 and 1 <= int(own) <= int(count)):
            raise ConfigError(f'expected K/N with K from 1 to N, such as 2/8, not "{text}".', "--part")
        return int(own), int(count)
    said = {
        key: os.environ.get(f"SLURM_ARRAY_TASK_{key}", "") for key in ("ID", "COUNT", "MIN", "MAX", "STEP")
    }
    if not said["ID"]:
        return 1, 1
    with suppress(ValueError, ZeroDivisionError):
        first, step = int(said["MIN"] or 0), int(said["STEP"] or 1)
        last = int(said["MAX"] or first + step * (int(said["COUNT"]) - 1))
        tasks = range(first, last + 1, step)
        if int(said["COUNT"] or len(tasks)) == len(tasks):
            return tasks.index(int(said["ID"])) + 1, len(tasks)
    raise ConfigError(
        "this job array's tasks are not an even range, so they cannot share out the runs. "
        "Submit a range such as --array=0-7 (finished runs are skipped), or give each task --part K/N."
    )
