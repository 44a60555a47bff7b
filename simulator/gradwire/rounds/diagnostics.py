"""What `diagnostics = true` logs about an aggregation. It changes neither weights nor byte counts."""

import math
from collections.abc import Callable

from torch import Tensor

from gradwire.comm.collectives import PerWorker
from gradwire.comm.group import Group
from gradwire.layout import Layout


def diagnose(
    group: Group, update: PerWorker[Tensor], layout: Layout, aggregate: Callable[[PerWorker[Tensor]], Tensor]
) -> Tensor:
    """Call `aggregate`, and log how far its estimate and the workers' updates are from the exact mean."""
    held, free = group.run(update), group.unmetered()
    estimate = aggregate(held)
    exact = free.mean(held)
    drift = free.mean(lambda worker: (held(worker) - exact).double().square().sum())
    group.log("client_drift", drift.sqrt())
    group.log("compression_error", _relative_error(estimate, exact))
    for name, part, truth in zip(layout.names, layout.split(estimate), layout.split(exact), strict=True):
        group.log(
            f"compression_error.{''.join(c if c.isalnum() or c in '_.' else '-' for c in name)}",
            _relative_error(part, truth),
        )
    return estimate


def _relative_error(estimate: Tensor, exact: Tensor) -> float:
    error, norm = float((estimate.double() - exact).norm()), float(exact.double().norm())
    return error / norm if norm else math.inf if error else 0.0
