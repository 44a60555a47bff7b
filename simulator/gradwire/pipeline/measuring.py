"""Timing operators one at a time, so that the model need not fit the device."""

import platform
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from gradwire.errors import ConfigError
from gradwire.pipeline.meta_pass import Call, DeviceInterpreter, tensors_in

REPEATS = 5  # after one call that warms up
ENOUGH_SECONDS = 1.0  # for one operator


def describe(device: torch.device) -> str:
    """Describe the hardware that a measurement belongs to."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"{threads} thread{'s' * (threads > 1)} of an {platform.machine()} CPU"


def measure(calls: Sequence[Call], device: torch.device) -> list[tuple[float, float]]:
    """Measure each call's median forward and backward seconds. Calls that are alike are timed once."""
    keys = [repr((call.target, tree_map(_form, (call.args, call.kwargs)))) for call in calls]
    seconds = {}
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        for key, call in dict(zip(keys, calls, strict=True)).items():
            try:
                seconds[key] = _median(call, device)
            except RuntimeError as error:
                cause = str(error).strip().partition("\n")[0]
                raise ConfigError(f"{call.operator.name} cannot be timed on {device} ({cause}).") from error
    return [seconds[key] for key in keys]


def _form(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.requires_grad
    return value


def _median(call: Call, device: torch.device) -> tuple[float, float]:
    _once(call, device)
    samples = [_once(call, device)]
    while len(samples) < REPEATS and sum(map(sum, samples)) < ENOUGH_SECONDS:
        samples.append(_once(call, device))
    forward, backward = map(statistics.median, zip(*samples, strict=True))
    return forward, backward


def _once(call: Call, device: torch.device) -> tuple[float, float]:
    divides = call.operator.kind.rstrip("_") in ("div", "floor_divide", "remainder", "fmod")
    leaves: list[Tensor] = []

    def real(value: Any) -> Any:
        if isinstance(value, torch.device):
            return device
        if isinstance(body := getattr(value, "__self__", None), DeviceInterpreter):
            return DeviceInterpreter(body.module, device).run  # type: ignore[arg-type]
        if not isinstance(value, Tensor):
            return value
        span = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
        memory = torch.empty(max(span, 0), dtype=value.dtype, device=device)
        # Zero is an index into anything, and a mask of ones hides nothing.
        ones = divides or value.dtype is torch.bool
        memory = memory.uniform_(0.1, 1) if value.is_floating_point() else memory.fill_(ones)
        tensor = memory.as_strided(value.shape, value.stride()).detach()
        if value.requires_grad:
            leaves.append(tensor.requires_grad_())
        return tensor.clone() if any(value is each for each in call.written) else tensor

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    args, kwargs = tree_map(real, (call.args, call.kwargs))
    start = now()
    result = call.target(*args, **kwargs)
    forward = now() - start
    outputs = [each for each in tensors_in(result) if each.requires_grad]
    if not (outputs and leaves):
        return forward, 0.0
    gradients = [torch.ones_like(each) for each in outputs]
    start = now()
    torch.autograd.grad(outputs, leaves, gradients, allow_unused=True)
    return forward, now() - start
