"""Choosing the device, and setting up the process to compute on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch

from gradwire.errors import ConfigError


def is_xla(device: torch.device | str) -> bool:
    """Return whether `device` is XLA. Raise `ConfigError` if it is and torch_xla is missing."""
    if str(device).lower() != "xla":
        return False
    if not find_spec("torch_xla"):
        advice = (
            "pip install 'gradwire[xla]', in an environment of its own, since it fixes PyTorch's version."
        )
        raise ConfigError(f'"xla" needs torch_xla: {advice}', "device")
    return True


def find_device(name: str | torch.device, local_rank: int = 0) -> torch.device:
    """Return the device that `name` means. `auto` is CUDA if available. A machine's ranks take its GPUs in turn.

    This device holds the weights and the plugins' tensors, so for `xla` it is the CPU.
    """
    if is_xla(name):
        name = "cpu"
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name.lower() if isinstance(name, str) else name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ConfigError(f'cannot be "{name}". Choose from: auto, cpu, cuda, cuda:N, xla.', "device")
    if device.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise ConfigError(f'"{name}" is not there: PyTorch sees {count} CUDA devices.', "device")
    return device if device.index is not None else torch.device("cuda", local_rank % count)


@contextmanager
def reproducible(device: torch.device, threads: int) -> Iterator[None]:
    """Set the threads and cuDNN's flags for a block, so that a run repeats bit for bit."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True, allow_tf32=False):
            yield
    finally:
        torch.set_num_threads(before)
