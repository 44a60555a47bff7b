"""What the feedback rules share."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradwire import Aggregator, ConfigError, Echo, Feedback, Group, Layout, PerWorker, kernels
from gradwire_algorithms.aggregators.global_randk import GlobalRandK
from gradwire_algorithms.compressors.randk import RandK


@dataclass(frozen=True)
class Tracking(Feedback):
    """Each worker compresses the difference from a vector of its own, and the server tracks their mean.

    That holds only if the inner rule's result is the weighted mean of what it echoes.
    """

    def differences(
        self, group: Group, update: PerWorker[Tensor], own: PerWorker[Tensor], layout: Layout, settle: Echo
    ) -> Tensor:
        """The inner rule's mean of `update` minus `own`. `settle` learns what each difference decodes to."""
        message, wanted = layout.zeros(), dict[int, Tensor]()

        def difference(worker: int) -> Tensor:
            torch.sub(update(worker), own(worker), out=message)
            if group.diagnostics:
                wanted[worker] = message.clone()
            return message

        def echo(worker: int, sent: Tensor) -> None:
            if group.diagnostics:
                log_residual(group, wanted.pop(worker) - sent)
            settle(worker, sent)

        return self.inner.aggregate(group.scope("inner"), difference, layout, echo)


def contracting(inner: Aggregator) -> Aggregator:
    """The form of a rule whose error is below its input. Any other error would grow each time it is fed back."""
    if isinstance(inner, RandK) and inner.scaled is None:
        return replace(inner, scaled=False)
    if isinstance(inner, RandK | GlobalRandK) and inner.scaled and (inner.ratio or 0) <= 0.5:
        raise ConfigError(
            "makes the error larger than the update, so this feedback would diverge. "
            'Set it to false, or use feedback = "diana".',
            "scaled",
        )
    return inner


def log_residual(group: Group, residual: Tensor) -> None:
    """Log the norm of what a worker has left unsent, if the run asks for diagnostics."""
    if group.diagnostics:
        group.log("residual_norm", kernels.bucket_norms(residual, "l2"))
