"""The stepper for `device = "xla"`."""

from gradwire.task.xla import chips
from gradwire.workers.stepper import Stepper


class XLAStepper(Stepper):
    """Steps as the eager one does, on a dispatcher whose passes are XLA graphs. Each process takes one chip."""

    def most_processes(self) -> int:
        return max(chips(), 1)
