"""`gradwire list`."""

import dataclasses
import json
import shutil
import textwrap
from itertools import groupby
from typing import Annotated

import typer


def listing(
    which: Annotated[
        str | None,
        typer.Argument(
            metavar="[KIND|NAME]", help="Such as compressors, qsgd, recipes or sweeps.  [default: everything]"
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the list as JSON.")] = False,
) -> None:
    """Show the plugins, and the shipped recipes and sweeps.

    Each plugin comes with its options, defaults and paper.
    """
    from gradwire_experiments.config import catalogue

    entries = catalogue.entries(which)
    if as_json:
        print(json.dumps([dataclasses.asdict(entry) for entry in entries], indent=2, default=str))
        return
    if len(many := [entry for entry in entries if catalogue.from_torchvision(entry)]) > 1:
        names = ", ".join(entry.name for entry in many)
        entries = [entry for entry in entries if entry not in many]
        entries.append(catalogue.Entry("model", "torchvision's classifiers", names))
    width = max(min(shutil.get_terminal_size().columns, 110), 40)
    for kind, group in groupby(entries, key=lambda entry: entry.kind):
        print(f"{kind}s")
        for entry in group:
            print(f"  {entry.name}" + f"  ({entry.paper})" * bool(entry.paper))
            for text in (entry.summary, catalogue.spell(entry)):
                for line in textwrap.wrap(text, width - 6, break_on_hyphens=False):
                    print(f"      {line}")
            if entry.path:  # on one line, to be copied
                print(f"      {entry.path}")
        print()
