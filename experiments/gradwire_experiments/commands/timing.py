"""`gradwire timing`."""

import json
import sys
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from gradwire.errors import ConfigError, StorageError


def _option(metavar: str | None, help: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=help, metavar=metavar, show_default=False, **more)


def timing(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Runs, or folders of runs.")],
    bandwidth: Annotated[str | None, _option("B", 'Of every worker, such as "100 Mbit/s".')] = None,
    latency: Annotated[str | None, _option("L", 'Of one hop, such as "50 us".')] = None,
    topology: Annotated[str | None, _option("T", "ring, tree, star or two_level.")] = None,
    workers: Annotated[int | None, _option("W", "In each round.", min=1, max=100_000)] = None,
    overlap: Annotated[bool | None, _option(None, "Send during the backward pass.")] = None,
    seconds_per_batch: Annotated[str | None, _option("S", "In place of the measured time.")] = None,
    speedup: Annotated[float | None, _option("X", "Divides every measured time.")] = None,
    network: Annotated[Path | None, _option("FILE", "A TOML file's network table.")] = None,
    changes: Annotated[
        list[str] | None, _option("KEY=VALUE", "Any key, such as compute.stragglers=0.1.", "--set")
    ] = None,
    target: Annotated[str | None, _option("VALUE", "Default: the best that all runs reach.")] = None,
    metric: Annotated[str | None, _option("NAME", "Default: top1_accuracy.")] = None,
    plots: Annotated[Path | None, _option("DIR", "Draw the figures into this folder.")] = None,
    suffix: Annotated[str, _option("F", "Of the figures: png (default), pdf or svg.", "--format")] = "png",
    trace: Annotated[Path | None, _option("FILE", "Write a trace for Perfetto, as JSON.")] = None,
    timeline: Annotated[Path | None, _option("FILE", "Draw the trace: .png, .pdf or .svg.")] = None,
    rounds: Annotated[str | None, _option("A-B", "The rounds to trace. Default: the last three.")] = None,
    warmup: Annotated[int, Option(min=0, metavar="N", help="Charge the first N rounds like the others.")] = 0,
    as_json: Annotated[
        bool, Option("--json", help="Print JSON: an object, or a list for several runs.")
    ] = False,
) -> None:
    """Say how long finished runs would take on other links and workers, from their logs.

    What no option changes stays as it was in the run.
    """
    from gradwire.options import convert
    from gradwire_experiments.timing import analysis, staged
    from gradwire_experiments.timing.logged import cannot_retime, read_runs

    suffix = convert("--format", Literal["png", "pdf", "svg"], suffix.lstrip("."))
    if rounds and not (trace or timeline):
        raise ConfigError("chooses the rounds of a trace, so it needs --trace or --timeline.", "--rounds")
    flags = {
        "network.bandwidth": bandwidth,
        "network.latency": latency,
        "network.topology": topology,
        "network.overlap": overlap,
        "compute.seconds_per_batch": seconds_per_batch,
        "compute.speedup": speedup,
    }
    keys = _network_keys(network) if network else {}
    keys |= dict(map(_change, changes or ())) | {
        key: value for key, value in flags.items() if value is not None
    }

    logs, left_out = read_runs(folders)
    pipelines = [log for log in logs if "pipeline" in log.attributes]
    logs = [log for log in logs if "pipeline" not in log.attributes]
    if pipelines and any((keys, workers, target, metric, warmup, plots, trace, timeline)):
        if not logs:
            raise ConfigError(cannot_retime(pipelines[0]))
        left_out, pipelines = [*left_out, *map(cannot_retime, pipelines)], []
    for line in left_out:
        print(line, file=sys.stderr)
    goal, studies = analysis.Target.of(logs, metric, target), analysis.studies(logs, keys, workers, warmup)
    everyone = [analysis.findings(study, studies, goal) for study in studies]

    written = []
    if trace or timeline:
        from gradwire_experiments.timing import trace as tracing

        traces = [(study.label, tracing.spans(study, rounds)) for study in studies]
        if timeline:
            from gradwire_experiments.timing.timeline import draw

            draw(traces, timeline)
        if trace:
            _write(trace, json.dumps(tracing.chrome_trace(traces)))
        written += [path for path in (trace, timeline) if path]
    if plots:
        from gradwire_experiments.timing import plots as plotting

        written += plotting.draw(studies, everyone, goal, plots, suffix)

    own_times = [staged.findings(log) for log in pipelines]
    if as_json:
        both = everyone + own_times
        print(json.dumps(both if len(both) > 1 else both[0], indent=2))
        return
    from gradwire_experiments.timing.tables import show, show_stages

    if everyone:
        show(everyone, written)
    for place, each in enumerate(own_times, len(everyone)):
        print(end="\n" * bool(place))
        show_stages(each)


def _change(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ConfigError(f"expected KEY=VALUE, such as compute.stragglers=0.1, not {text!r}.", "--set")
    return key.strip(), value.strip().strip("\"'")


def _network_keys(path: Path) -> dict[str, Any]:
    from gradwire.text import read_text

    try:
        table = tomllib.loads(read_text(path)).get("network")
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}.", "--network") from None
    if not isinstance(table, dict):
        raise ConfigError(f"{path} has no [network] table.", "--network")
    return {f"network.{key}": value for key, value in table.items()}


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise StorageError(f"{path} cannot be written: {error.strerror or error}.") from None
