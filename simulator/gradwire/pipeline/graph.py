"""A model's profile: its operators in one topological order, and the tensors between them. It needs no torch."""

import dataclasses
from dataclasses import dataclass

from gradwire.config.options import Natural, NonNegative


@dataclass(frozen=True)
class OperatorCost:
    """What one operator costs for one micro-batch. Its seconds count only if the graph was `measured`."""

    name: str
    forward_flops: Natural = 0
    backward_flops: Natural = 0
    forward_seconds: NonNegative = 0.0
    backward_seconds: NonNegative = 0.0
    activation_bytes: Natural = 0  # kept for the backward pass, and by no earlier operator
    may_start_stage: bool = True


@dataclass(frozen=True)
class Edge:
    """A tensor between operators. The model's input comes from -1, and its output goes one past the last."""

    nbytes: Natural
    producer: int
    consumers: tuple[Natural, ...]
    tied: bool = False  # a weight, which its first user's stage sends on to the others


@dataclass(frozen=True)
class Weight:
    """A parameter or buffer. It lives with the first operator that uses it."""

    nbytes: Natural
    owner: Natural
    trained: bool = True


@dataclass(frozen=True)
class OperatorGraph:
    """A model's operators in order. Cut c is the place before `operators[c]`, and a stage lies between cuts."""

    model: str
    operators: tuple[OperatorCost, ...]
    edges: tuple[Edge, ...]
    weights: tuple[Weight, ...]
    measured: str = ""  # where the operators were timed
    examples: Natural = 0  # in the micro-batch, or 0 if that is unknown
    signature: str = ""  # `Traced.signature`, if it was traced

    def __post_init__(self) -> None:
        count = len(self.operators)
        if not count:
            raise ValueError("it has no operators")
        if any(not -1 <= edge.producer < user <= count for edge in self.edges for user in edge.consumers):
            raise ValueError("its operators are not in topological order")
        if any(weight.owner >= count for weight in self.weights):
            raise ValueError("a weight belongs to no operator")

    @property
    def forward_flops(self) -> int:
        """The FLOPs of the whole model's forward pass, for one micro-batch."""
        return sum(each.forward_flops for each in self.operators)

    @property
    def parameter_bytes(self) -> int:
        """The bytes of the whole model's parameters and buffers."""
        return sum(weight.nbytes for weight in self.weights)

    def timed(self, seconds: list[tuple[float, float]], where: str) -> "OperatorGraph":
        """Return the same graph, with each operator's forward and backward time."""
        operators = tuple(
            dataclasses.replace(each, forward_seconds=forward, backward_seconds=backward)
            for each, (forward, backward) in zip(self.operators, seconds, strict=True)
        )
        return dataclasses.replace(self, operators=operators, measured=where)
