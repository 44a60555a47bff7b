"""A time that no split can beat, for problems too large to solve exactly."""

import itertools
import math
from dataclasses import replace

import numpy as np

from gradwire_algorithms.planning.costs import Hardware, Problem
from gradwire_algorithms.planning.search import Search

_MOST_SETS = 2048  # of devices, in the simpler cluster
_HALVINGS = 6


def lower_bound(problem: Problem, known_seconds: float) -> float:
    """Return the largest of three bounds: perfect balance, the longest operator, and a better cluster's optimum."""
    chain, hardware = problem.chain, problem.hardware
    balance = chain.seconds[-1] * problem.replicas / hardware.speeds.sum()
    low, high = float(max(balance, np.diff(chain.seconds).max() / hardware.speeds.max())), known_seconds
    better = replace(problem, hardware=_simpler(hardware))
    search = Search(better)
    for _ in range(_HALVINGS if search.complete and low < high else 0):
        found = search.within(middle := (low + high) / 2)
        low, high = (low, better.bottleneck(found)) if found else (middle, high)
    return low


def sets(kinds: list[list[int]]) -> int:
    """Count the different sets of devices, where devices of one kind are interchangeable."""
    return math.prod(len(kind) + 1 for kind in kinds)


def _simpler(hardware: Hardware) -> Hardware:
    """Raise speeds, memories and, if need be, bandwidths until there are few kinds of device."""
    ones, bandwidths = np.ones(len(hardware)), hardware.bandwidths
    groups = Hardware(ones, ones, bandwidths).kinds
    if sets(groups) > _MOST_SETS:
        fastest = bandwidths[~np.eye(len(hardware), dtype=bool)].max()
        bandwidths, groups = np.full_like(bandwidths, fastest), [list(range(len(hardware)))]
    speeds, memories = hardware.speeds.copy(), hardware.memories.copy()
    group_of = {device: number for number, group in enumerate(groups) for device in group}
    kinds = sorted(Hardware(speeds, memories, bandwidths).kinds, key=lambda k: (group_of[k[0]], speeds[k[0]]))
    while sets(kinds) > _MOST_SETS:
        pairs = [(a, b) for a, b in itertools.pairwise(kinds) if group_of[a[0]] == group_of[b[0]]]
        slower, faster = min(
            pairs, key=lambda pair: speeds[pair[1][0]] * len(pair[0]) - speeds[pair[0]].sum()
        )
        kinds.remove(slower)
        faster += slower
        speeds[faster], memories[faster] = speeds[faster].max(), memories[faster].max()
    return Hardware(speeds, memories, bandwidths)
