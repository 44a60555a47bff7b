"""One stage's part in a pass of micro-batches, on torch.distributed.pipelining."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from gradwire.comm.transport import Distributed, Transport
from gradwire.pipeline.cutting import Piece
from gradwire.timing.stages import Schedule

Forward = Callable[[int, tuple[Tensor, ...]], tuple[Tensor, ...]]  # (micro-batch, received) -> sent
Phase = Callable[[str], Any]  # "forward" or "backward" -> a context in which that is computed

_OLDER = torch.__version__ < "2.12.0.dev"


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
    stage = (_OlderStage if _OLDER else _Stage)(_Call(forward, phase), line, piece.received, sent, device)
    kind = Schedule1F1B if schedule == "1f1b" and backward else ScheduleGPipe
    loss_fn = (lambda loss, _: loss[0].sum()) if backward else None
    # The library refuses fewer micro-batches than stages, as a last batch may have, though it runs them rightly.
    steps = kind(stage, max(count, line.size), loss_fn=loss_fn, scale_grads=False)
    steps._n_microbatches = count
    try:
        with line.connected():
            steps.step(*[inputs] * (line.rank == 0), target=torch.zeros(count))
    except _Fault as fault:
        raise fault.error from fault.error.__cause__


def _on_the_wire(example: Tensor) -> Tensor:
    return example.new_empty(example.shape).requires_grad_(example.requires_grad)


class _Fault(BaseException):
    """Carries a model's own error past PyTorch's pipelining, which would hide it, and the check for lost ranks."""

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
    """A stage that sends gradients back for exactly the values that need one. PyTorch before 2.13 wants all."""

    submod: _Call

    def __init__(
        self, call: _Call, line: Distributed, received: list[Tensor], sent: list[Tensor], device: torch.device
    ) -> None:
        self._received, self._sent = tuple(map(_on_the_wire, received)), tuple(map(_on_the_wire, sent))
        super().__init__(call, line.rank, line.size, device, self._received, self._sent, group=line.group)

    def backward_one_chunk(self, *arguments: Any, **options: Any) -> None:
        if self.has_backward:
            with _own_faults(), self.submod.phase("backward"):
                super().backward_one_chunk(*arguments, **options)

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        if self.has_backward and not self.is_first:
            self.grad_send_info = [self.stage_index - 1 if e.requires_grad else None for e in self._received]
            self.bwd_cache[bwd_chunk_id] = tuple(
                torch.zeros_like(e, device=self.device) if gradient is None and e.requires_grad else gradient
                for gradient, e in zip(self.bwd_cache[bwd_chunk_id], self._received, strict=True)
            )
        return super().get_bwd_send_ops(bwd_chunk_id)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        requests = super().get_bwd_recv_ops(bwd_chunk_id)
        if len(requests) < len(self._sent):
            return requests
        return [each for each, example in zip(requests, self._sent, strict=True) if example.requires_grad]


class _OlderStage(_Stage):
    """The stage for PyTorch before 2.12, which asks autograd for the gradient of every input, even integers."""

    def _prepare_forward_infra(self, *arguments: Any, **options: Any) -> Any:
        backward, self.has_backward = self.has_backward, False
        result = super()._prepare_forward_infra(*arguments, **options)
        self.has_backward = backward
        return result

    def _retrieve_recv_activations(self, fwd_chunk_id: int) -> tuple[Tensor, ...]:
        values = zip(super()._retrieve_recv_activations(fwd_chunk_id), self._received, strict=True)
        return tuple(value.requires_grad_(self.has_backward and e.requires_grad) for value, e in values)

    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        greetings = super()._get_init_p2p_neighbors_ops()
        for each in greetings:  # 2.9 sends eight bytes to a buffer of four, at which gloo aborts
            each.tensor = torch.zeros(1, device=self.device)
        return greetings
