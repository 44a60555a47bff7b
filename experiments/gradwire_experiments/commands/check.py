"""`gradwire check`."""

import dataclasses
import json
from typing import Annotated

import typer

from gradwire_experiments.processes import exits


def check(
    plugin: Annotated[
        str, typer.Argument(metavar="NAME|FILE.py:CLASS", help="A compressor, aggregator or algorithm.")
    ],
    options: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Its options, such as bits=2.", show_default=False),
    ] = None,
    workers: Annotated[int, typer.Option(min=1, max=256, help="How many workers to try it on.")] = 8,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Test a plugin against the contract, and measure it. Exits with 1 if a check fails."""
    from gradwire.testing.conformance import examine
    from gradwire_experiments.config import overrides

    report = examine(overrides.apply({"name": plugin}, options or ()), workers=workers, measure=True)
    if as_json:
        print(json.dumps({**dataclasses.asdict(report), "passed": not report.failures}, indent=2))
    else:
        print("\n".join([str(report), *_figures(report.figures)]))
    if report.failures:
        raise typer.Exit(exits.FAILED)


def _figures(figures: dict[str, float]) -> list[str]:
    lines = []
    if "error" in figures:
        lines += ["", "On a matrix and a vector of normal entries, 20,301 in all:"]
        lines += [f"  bits per entry  {figures['bits_per_entry']:.3f}"]
        lines += [f"  error           {figures['error']:.3g} of the exact mean's norm"]
    if "bias" in figures:
        bias = f"{figures['bias']:.3g} of it" if figures["bias"] else "none that shows above the noise"
        lines += [f"  bias            {bias}"]
    for job in ("encode", "decode", "aggregate"):
        if seconds := figures.get(f"{job}_seconds"):
            lines += ["", "For one worker, on a million entries and one core:"] if job != "decode" else []
            copies = seconds / figures["copy_seconds"]
            lines += [f"  {job:<16}{1e3 * seconds:.2f} ms, or {copies:.1f} times a memory copy"]
    return lines
