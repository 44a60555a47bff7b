"""An operator graph as running totals over the places where it may be cut."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gradwire import OperatorGraph

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Chain:
    """Running totals with an entry for each cut, both ends included. `crossing` alone is not a total."""

    cuts: Array  # as places in the graph
    seconds: Array  # forward and backward, at speed 1
    forward_seconds: Array
    crossing: Array  # bytes that are produced before the cut and used after it
    activations: Array
    gradients: Array
    state: Array  # weights, gradients and optimizer state

    @classmethod
    def of(cls, graph: OperatorGraph, flops_per_second: float, optimizer_states: int) -> Self:
        """Build a graph's chain, for an optimizer that keeps `optimizer_states` numbers for each trained one."""
        operators, count = graph.operators, len(graph.operators)
        if graph.measured:
            times = np.array([(each.forward_seconds, each.backward_seconds) for each in operators])
        else:
            flops = [(each.forward_flops, each.backward_flops) for each in operators]
            times = np.array(flops, float) / flops_per_second

        crossing = np.zeros(count + 1)
        for edge in graph.edges:
            crossing[edge.producer + 1 : max(edge.consumers, default=-1) + 1] += edge.nbytes
        crossing[[0, count]] = 0

        gradients, state = np.zeros(count), np.zeros(count)
        for weight in graph.weights:
            gradients[weight.owner] += weight.nbytes * weight.trained
            state[weight.owner] += weight.nbytes * (2 + optimizer_states if weight.trained else 1)

        whole = cls(
            cuts=np.arange(count + 1),
            seconds=_totals(times.sum(axis=1)),
            forward_seconds=_totals(times[:, 0]),
            crossing=crossing,
            activations=_totals([each.activation_bytes for each in operators]),
            gradients=_totals(gradients),
            state=_totals(state),
        )
        return whole.only([0, *(cut for cut in range(1, count) if operators[cut].may_start_stage), count])

    def __len__(self) -> int:
        """The number of pieces that stages are made of."""
        return len(self.cuts) - 1

    def only(self, cuts: ArrayLike) -> Self:
        """Return the chain with no cuts but these, which are places in the graph."""
        kept = np.searchsorted(self.cuts, cuts)
        return type(self)(**{key: totals[kept] for key, totals in vars(self).items()})

    def activation_bytes(self, start: Array | int, end: Array | int) -> Any:
        """What a stage holds for each micro-batch in flight: what it received, and what it keeps."""
        return self.crossing[start] + self.activations[end] - self.activations[start]

    def coarsened(self, k: int) -> Self:
        """Merge neighbours until k clusters are left: first those that are light and exchange the most."""
        memory = self.state + self.activations
        load = sum(totals / (totals[-1] or 1) for totals in (self.seconds, memory, self.cuts / 100))
        narrowness = 1 / (self.crossing + 1)
        kept = np.arange(len(self.cuts))
        while len(kept) - 1 > k:
            merged = np.take(load, kept[2:]) - np.take(load, kept[:-2])
            kept = np.delete(kept, 1 + np.argmin(merged**2 * narrowness[kept[1:-1]]))
        return self.only(self.cuts[kept])


def _totals(values: ArrayLike) -> Array:
    return np.concatenate([[0.0], np.cumsum(np.asarray(values, float))])
