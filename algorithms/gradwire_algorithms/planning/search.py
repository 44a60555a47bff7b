"""Choosing cuts and devices together: a dynamic program over sets of devices, inside a bisection on time.

Stages are placed from the last to the first, since under 1F1B a stage's memory depends on how many follow it.
A state is the set of devices taken and the team of the stage being placed. It holds, for each cut at which
that stage could end, the cheapest boundary to a tail whose stages all keep to the time limit. No more of the
tail matters, so keeping every state is exact: O(2^D D^2 n) for D devices and n cuts.
"""

import heapq
import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from gradwire_algorithms.planning.chain import Array
from gradwire_algorithms.planning.costs import Problem, Split, Team

TOLERANCE = 1e-9  # times that differ by less than this share are equal
_MOST_TEAMS = 128

Taken = frozenset[int]
Level = dict[Taken, dict[Team, Array]]


class Search:
    """A search for splits. With `order` it chooses only cuts; with `width` it keeps so many states a depth."""

    def __init__(self, problem: Problem, width: int | None = None, order: Sequence[Team] = ()) -> None:
        self.problem, self.width, self.order = problem, width, order
        self.teams, self._all_teams = (list(order), False) if order else _teams(problem)
        self.proven = 0.0  # no split is faster than this
        self.complete = self._all_teams  # whether the last call of `within` left nothing out

    def best(self, start: Split) -> Split:
        """The fastest split that can be found, or else `start`."""
        best, high = start, self.problem.bottleneck(start)
        low, halve = self.problem.chain.seconds[-1] / self._capacity(frozenset())[0], True
        while high > 0:
            # A split's own time is the next upper bound, so failing just below it ends the search.
            below = high * (1 - TOLERANCE)
            limit = min((low + high) / 2, below) if halve else below
            found = self.within(limit)
            if found and (seconds := self.problem.bottleneck(found)) < high:
                best, high, halve = found, seconds, True
                continue
            if self.complete:
                self.proven = max(self.proven, high if limit == below else limit)
            if limit == below:
                break
            low, halve = limit, high - limit > 0.02 * high
        return best

    def within(self, limit: float) -> Split | None:
        """A split that fits in memory and has no stage slower than `limit`, with as few stages as can be."""
        problem, self.complete = self.problem, self._all_teams
        at_the_end = np.append(np.full(len(problem.chain), math.inf), 0)
        level: Level = {frozenset(team): {team: at_the_end} for team in self._free(frozenset(), 1)}
        history: list[tuple[Level, Level]] = []
        for depth in range(1, (len(self.order) or problem.most_stages) + 1):
            reached = {
                taken: {team: self._stage(team, ends, depth, limit) for team, ends in states.items()}
                for taken, states in level.items()
            }
            history.append((level, reached))
            whole = [(own[0], team, taken) for taken in reached for team, own in reached[taken].items()]
            seconds, team, taken = min(whole, key=lambda each: each[0], default=(math.inf, (), frozenset()))
            if seconds <= limit and seconds < math.inf and problem.stages in (None, depth):
                return self._retrace(history, taken, team, limit)
            if depth < (len(self.order) or problem.most_stages):
                level = self._extend(reached, depth + 1, limit)
        return None

    def _stage(self, team: Team, ends: Array, depth: int, limit: float) -> Array:
        """For each cut, the least time of a stage that starts there, without the boundary at its start."""
        busy, least = self.problem.busy_seconds(team), np.full(len(ends), math.inf)
        open_ends = np.flatnonzero(ends < math.inf)
        first, last = open_ends[0], open_ends[-1]
        starts = np.arange(busy.searchsorted(busy[first] - limit * (1 + TOLERANCE)), last)
        totals = np.append((ends + busy)[first : last + 1], math.inf)
        low = np.maximum(starts + 1, first) - first
        high = np.minimum(self.problem.furthest(team, depth)[starts], last) + 1 - first
        if (high == last + 1 - first).all():
            cheapest = np.minimum.accumulate(totals[::-1])[::-1][low]
        else:
            windows = np.stack([low, np.maximum(high, 0)], axis=1).ravel()
            cheapest = np.where(low < high, np.minimum.reduceat(totals, windows)[::2], math.inf)
        least[starts] = cheapest - busy[starts]
        return least

    def _extend(self, reached: Level, depth: int, limit: float) -> Level:
        """Put each free team before each state's stage."""
        chain, hardware = self.problem.chain, self.problem.hardware
        bytes_before = chain.state + chain.activations * self.problem.in_flight(depth)
        ranked = []
        for taken, states in reached.items():
            if not (free := self._free(taken, depth)):
                continue
            # What is before a cut must be within the means of the devices that are left.
            speed, memory = self._capacity(taken)
            stop = min(
                chain.seconds.searchsorted(limit * speed * (1 + TOLERANCE), "right"),
                bytes_before.searchsorted(memory, "right"),
            )
            least = np.stack(list(states.values()))[:, 1:stop]
            cuts = 1 + np.flatnonzero(((least <= limit) & (least < math.inf)).any(axis=0))
            if not len(cuts):
                continue
            links = np.array([[hardware.link(sender, team)[0] for sender in free] for team in states])
            boundaries, own = 2 * chain.crossing[cuts] / links[:, :, None], least[:, None, cuts - 1]
            ends = np.where((own + boundaries <= limit) & (own < math.inf), boundaries, math.inf).min(axis=0)

            # The most promising states leave the least work for the means that remain.
            if limit < math.inf:
                speeds = np.array([hardware.speed(team) for team in free])
                left = (chain.seconds[cuts] + ends * speeds[:, None]).min(axis=1) / speed
            else:
                left = np.where(ends < math.inf, bytes_before[cuts] / memory, math.inf).min(axis=1)
            ranked += [(left[n], taken, free[n], cuts, ends[n]) for n in np.flatnonzero(left < math.inf)]

        if self.width and len(ranked) > self.width:
            ranked, self.complete = heapq.nsmallest(self.width, ranked, key=lambda each: each[0]), False
        level: Level = {}
        for _, taken, team, cuts, ends in ranked:
            everywhere = level.setdefault(taken.union(team), {})[team] = np.full(len(chain) + 1, math.inf)
            everywhere[cuts] = ends
        return level

    def _retrace(self, history: list[tuple[Level, Level]], taken: Taken, team: Team, limit: float) -> Split:
        problem, cuts, teams = self.problem, [0], [team]
        for depth in range(len(history), 1, -1):
            start, ends = cuts[-1], history[depth - 1][0][taken][team]
            totals = (ends + problem.busy_seconds(team))[start + 1 : problem.furthest(team, depth)[start] + 1]
            cuts.append(cut := start + 1 + int(totals.argmin()))
            taken = taken.difference(team)
            team = next(
                after
                for after, least in history[depth - 2][1][taken].items()
                if problem.boundary_seconds(cut, team, after) == ends[cut]
                and least[cut] < math.inf
                and least[cut] + ends[cut] <= limit
            )
            teams.append(team)
        return Split(tuple(problem.chain.cuts[[*cuts, -1]].tolist()), tuple(teams))

    def _free(self, taken: Taken, depth: int) -> list[Team]:
        if self.order:
            return [self.order[-depth]]
        free = [team for team in self.teams if taken.isdisjoint(team)]
        if not self._all_teams:
            return free
        twins = self.problem.hardware.twins  # of devices that are alike, the earliest is taken first
        return [team for team in free if all(twins[each] in taken or twins[each] in team for each in team)]

    def _capacity(self, taken: Taken) -> tuple[float, float]:
        """Return upper bounds on the speed and the memory that one replica has left."""
        hardware, replicas = self.problem.hardware, self.problem.replicas
        devices: Iterable[int] = itertools.chain(*self.order) if self.order else range(len(hardware))
        left = [device for device in devices if device not in taken]
        return float(hardware.speeds[left].sum()) / replicas, float(hardware.memories[left].sum()) / replicas


def _teams(problem: Problem) -> tuple[list[Team], bool]:
    """The teams to choose from, and whether those are all. If not, they are neighbours in some order."""
    hardware, size = problem.hardware, problem.replicas
    devices = range(len(hardware))
    if size == 1 or math.comb(len(hardware), size) <= _MOST_TEAMS:
        return list(itertools.combinations(devices, size)), True
    orders = [
        list(devices),
        sorted(devices, key=lambda device: -hardware.speeds[device]),
        sorted(devices, key=lambda device: -hardware.memories[device]),
        sorted(devices, key=lambda device: device % (len(hardware) // size)),  # a replica to a machine
    ]
    starts = range(0, len(hardware) - size + 1, 1 if 4 * len(hardware) <= _MOST_TEAMS else size)
    teams = [tuple(sorted(order[start : start + size])) for order in orders for start in starts]
    return list(dict.fromkeys(teams)), False
