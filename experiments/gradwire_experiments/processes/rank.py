"""This process's place in its job."""

import torch.distributed as dist

from gradwire import launcher


def own_rank() -> int | None:
    """Return this process's rank, or None if no launcher started it and the caller has made no process group."""
    started = launcher.detect()
    return started.rank if started else dist.get_rank() if dist.is_initialized() else None
