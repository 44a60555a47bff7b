"""One stage's part in a pass of micro-batches, on torch.distributed.pipelining."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from gradwire.pipeline.cutting import Piece
from gradwire.pipeline.settings import Schedule
from gradwire.transport import Distributed, Transport

Forward = Callable[[int, tuple[Tensor, ...]], tuple[Tensor, ...]]  # (micro-batch, received) -> sent
Phase = Callable[[str], Any]  # "forward" or "backward" -> a context in which that is computed


def run_pass(
    line: Transport,
    schedule: Schedule,
    piece: Piece,
    inputs: Tensor,
    count: int,
    forward: Forward,
    phase: Phase,
    device: torch.device,
) -> None:
    """Pass `count` micro-batches of one size along a line of stages, and back if gradients are enabled.

    On the last stage `forward` gives a term of the loss. Gradients are added to those that there are.
    """
    backward = torch.is_grad_enabled()
    if not isinstance(line, Distributed):  # one stage
        for number, part in enumerate(inputs.tensor_split(count)):
            with phase("forward"):
                (loss,) = forward(number, (part,))
            if loss.requires_grad:
                with phase("backward"):
                    loss.backward()
        return

    sent = piece.sent if line.rank < line.size - 1 else [torch.empty(1, device="meta", requires_grad=True)]
    stage = _Stage(
        _Call(forward, phase),
        line.rank,
        line.size,
        device,
        input_args=tuple(map(_on_the_wire, piece.received)),
        output_args=tuple(map(_on_the_wire, sent)),
        group=line.group,
    )
    # 1F1B needs a micro-batch for each stage. With fewer, all are in flight under either schedule.
    kind = Schedule1F1B if schedule == "1f1b" and backward and count >= line.size else ScheduleGPipe
    steps = kind(
        stage, count, loss_fn=(lambda loss, _: loss[0].sum()) if backward else None, scale_grads=False
    )
    try:
        with line.connected():
            steps.step(*[inputs] * (line.rank == 0), target=torch.zeros(count))
    except _Fault as fault:
        raise fault.error from fault.error.__cause__


def _on_the_wire(example: Tensor) -> Tensor:
    return example.new_empty(example.shape).requires_grad_(example.requires_grad)


class _Fault(BaseException):
    """Carries a model's own error past the library, which would bury it, and past the check for lost ranks."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@contextmanager
def _own_faults() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _Fault(error) from None


class _Call(nn.Module):
    def __init__(self, forward: Forward, phase: Phase) -> None:
        super().__init__()
        self._forward, self.phase, self._calls = forward, phase, 0

    def forward(self, *received: Tensor) -> tuple[Tensor, ...]:
        self._calls += 1
        with _own_faults(), self.phase("forward"):
            return self._forward(self._calls - 1, received)


class _Stage(PipelineStage):
    submod: _Call

    def backward_one_chunk(self, *arguments: Any, **options: Any) -> None:
        if self.has_backward:
            with _own_faults(), self.submod.phase("backward"):
                super().backward_one_chunk(*arguments, **options)
