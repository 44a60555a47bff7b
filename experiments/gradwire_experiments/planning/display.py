"""Printing a plan: its stages, what they achieve, and its schedule in letters."""

import shutil
from collections.abc import Iterator
from typing import Any

import numpy as np
from rich.cells import cell_len

from gradwire import Seconds, Size
from gradwire_experiments.planning.plans import Plan
from gradwire_experiments.results.labels import printable

SCHEDULES = {"1f1b": "1F1B", "gpipe": "GPipe"}
_LETTERS = "fFbBx+."


def show(plan: Plan, flops_per_second: float) -> None:
    """Print the model, the stages, what they achieve, and the schedule."""
    width = max(shutil.get_terminal_size().columns, 40)
    parts = [
        _model(plan, flops_per_second),
        _stages(plan),
        _results(plan),
        _schedule(plan, width),
        _notes(plan),
    ]
    print("\n\n".join(filter(None, ("\n".join(map(printable, part)) for part in parts))))


def _time(seconds: float) -> str:
    return Seconds.of(seconds).brief()


def _size(nbytes: float) -> str:
    return Size.of(nbytes).brief()


def _flops(count: float) -> str:
    return f"{_size(count).removesuffix('B')}FLOP"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"


def _model(plan: Plan, flops_per_second: float) -> Iterator[str]:
    flops = f", {_flops(plan.forward_flops)} forward" if plan.forward_flops else ""
    yield f"{plan.model}: {_count(plan.operators, 'operator')}, {_size(plan.parameter_bytes)} of weights{flops}"
    batch = _count(plan.microbatches, "micro-batch")
    if plan.microbatch_size:
        batch += f" of {_count(plan.microbatch_size, 'example')}"
    yield f"A batch is {batch}{f', on each of {plan.replicas} replicas' * (plan.replicas > 1)}."
    source = f"measured on {plan.measured}" if plan.measured else f"{_flops(flops_per_second)}/s"
    yield f"Times are for one micro-batch. Speed 1 is {'as ' * bool(plan.measured)}{source}."


def _stages(plan: Plan) -> Iterator[str]:
    def row(number: int, stage: dict[str, Any]) -> dict[str, str]:
        limit = stage["memory_limit_bytes"]
        return {
            "stage": str(number),
            "device": printable(", ".join(stage["devices"])),
            "compute": _time(stage["forward_seconds"] + stage["backward_seconds"]),
            "transfer": _time(stage["transfer_seconds"]),
            **(
                {"all-reduce": _time(stage["all_reduce_seconds"] / plan.microbatches)}
                if plan.replicas > 1
                else {}
            ),
            "total": _time(stage["seconds"]),
            "memory": _size(stage["memory_bytes"]),
            "full": f"{stage['memory_bytes'] / limit:.0%}" if limit else "-",
            "starts at": stage["first"],
        }

    rows = [row(*each) for each in enumerate(plan.stages)]
    rows.insert(0, {key: key for key in rows[0]})
    widths = {key: max(cell_len(own[key]) for own in rows) for key in rows[0]}
    for own in rows:
        gaps = {key: " " * (widths[key] - cell_len(own[key])) for key in own}
        cells = [
            own[key] + gaps[key] if key in ("device", "starts at") else gaps[key] + own[key] for key in own
        ]
        yield "  ".join(cells).rstrip()


def _results(plan: Plan) -> Iterator[str]:
    seconds, bound = plan.bottleneck_seconds, plan.lower_bound_seconds
    if plan.optimal:
        quality = "the least possible"
    else:
        quality = (
            f"{seconds / bound - 1:.1%} above a lower bound of {_time(bound)}"
            if bound
            else "not proven least"
        )
    coarse = f" (searched on {_count(plan.clusters, 'cluster')})" if plan.clusters else ""
    yield f"Slowest stage  {_time(seconds)}, {quality}{coarse}"
    if not seconds:
        return
    verdict = (
        f"{plan.even_split_seconds / seconds:.2f} times as long"
        if plan.even_split_fits
        else "and does not fit"
    )
    yield f"Even split     {_time(plan.even_split_seconds)}, {verdict}"
    rate = plan.examples_per_second or plan.microbatches * plan.replicas / plan.batch_seconds
    unit = "examples" if plan.examples_per_second else "micro-batches"
    yield f"Throughput     {rate:{',.0f' if rate >= 100 else '.3g'}} {unit}/s, {_time(plan.batch_seconds)} a batch"
    yield f"Bubble         {plan.bubble:.1%} of the devices' time is idle"
    if plan.unused_devices:
        yield f"Unused         {', '.join(plan.unused_devices)}"


def _schedule(plan: Plan, width: int) -> Iterator[str]:
    """Yield a line of letters for each stage. A letter shows what fills most of its slice of time."""
    if not plan.batch_seconds:
        return
    columns = min(width, 200) - 7
    steps, edges = plan.steps(), np.linspace(0, plan.batch_seconds, columns + 1)
    dense = columns < 4 * (plan.microbatches + len(plan.stages))
    shares = np.zeros((len(plan.stages), len(_LETTERS), columns))
    for step in steps:
        letter = "+" if step.kind == "all-reduce" else step.kind[0]
        letter = letter.upper() if step.microbatch % 2 and not dense else letter
        overlap = np.minimum(edges[1:], step.end) - np.maximum(edges[:-1], step.start)
        shares[step.stage, _LETTERS.index(letter)] += overlap.clip(0) / edges[1]
    shares[:, _LETTERS.index(".")] = 1 - shares.sum(axis=1)
    if dense:
        forward, backward = shares[:, _LETTERS.index("f")], shares[:, _LETTERS.index("b")]
        alternating = (np.minimum(forward, backward) > 0.01) * (forward + backward)
        shares[:, _LETTERS.index("x")] = alternating

    legend = [
        "f forward",
        "b backward",
        *["x both"] * dense,
        *["+ all-reduce"] * (plan.replicas > 1),
        ". idle",
    ]
    capitals = "" if dense else "; even micro-batches in capitals"
    yield f"{SCHEDULES[plan.schedule]}: {', '.join(legend)}{capitals}"
    for number, row in enumerate(shares.argmax(axis=1)):
        yield f"{number:>5}  {''.join(_LETTERS[place] for place in row)}"


def _notes(plan: Plan) -> Iterator[str]:
    if not plan.bottleneck_seconds:
        yield "The model takes no time by its profile. FLOPs count only products and convolutions: try --measure."
    if plan.microbatches < len(plan.stages):
        yield "There are fewer micro-batches than stages, so the pipeline never fills. Raise --microbatches."
    if tied := max(stage["sent_tied_bytes"] for stage in plan.stages[:-1] or [{"sent_tied_bytes": 0}]):
        yield f"{_size(tied)} of tied weights travel with each micro-batch. Untied, they would stay in place."
