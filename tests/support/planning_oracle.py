"""The planner's problem, solved by trying everything. It shares no code with the planner.

A case is plain data. Each layer has `ms` (forward, backward), `output` and `weights` in bytes, and `reads`.
"""

import functools
import itertools
import math
import random


def random_case(seed, layers, devices, memory=False):
    rng = random.Random(seed)
    model = [
        {
            "ms": (rng.randint(0, 40) / 4, rng.randint(0, 80) / 4),
            "output": rng.choice([0, 1, 3, 10, 30]) * 10**5,
            "weights": rng.randint(0, 20) * 10**5,
            "reads": {n - 1, rng.randrange(n)} if n and rng.random() < 0.4 else {n - 1} - {-1},
        }
        for n in range(layers)
    ]
    names, rates = [f"d{n}" for n in range(devices)], [1, 3, 10, 100]
    speeds = [1.0] if rng.random() < 0.3 else [0.5, 1.0, 2.0, 3.5]
    cluster = {"devices": [{"name": name, "speed": rng.choice(speeds)} for name in names], "links": []}
    for device in cluster["devices"] if memory else ():
        device["memory"] = f"{rng.choice([8, 15, 15, 30])} MB"
    if rng.random() < 0.7:
        cluster["bandwidth"] = f"{rng.choice(rates)} Gbit/s"
    share = rng.choice([0, 0.3, 1])
    for pair in itertools.combinations(names, 2):
        if rng.random() < share:
            cluster["links"].append(
                {"between": rng.sample(pair, 2), "bandwidth": f"{rng.choice(rates)} Gbit/s"}
            )
    return model, cluster


def pipedream_text(model):
    nodes = [
        f"node{n + 1} -- Layer({n}) -- forward_compute_time={layer['ms'][0]}, "
        f"backward_compute_time={layer['ms'][1]}, activation_size={layer['output']}, "
        f"parameter_size={layer['weights']}"
        for n, layer in enumerate(model)
    ]
    edges = [f"\tnode{read + 1} -- node{n + 1}" for n, layer in enumerate(model) for read in layer["reads"]]
    return "\n".join(nodes[::-1] + edges)


def judge(model, cluster, microbatches, schedule):
    """A function from cuts and each stage's devices to the slowest stage's time, and the most bytes missing."""
    devices = {device["name"]: device for device in cluster["devices"]}
    rates = {frozenset(link["between"]): link["bandwidth"] for link in cluster["links"]}
    crossing = [
        sum(model[n]["output"] for n in range(cut) if any(n in later["reads"] for later in model[cut:]))
        for cut in range(len(model) + 1)
    ]

    @functools.cache
    def rate(a, b):
        text = rates.get(frozenset((a, b)), cluster.get("bandwidth"))
        return float(text.split()[0]) * 1e9 / 8 if text else math.inf

    def cost(cuts, teams):
        slowest, missing = 0, -math.inf
        for s, team in enumerate(teams):
            layers = model[cuts[s] : cuts[s + 1]]
            weights = sum(layer["weights"] for layer in layers)
            seconds = (
                sum(sum(layer["ms"]) for layer in layers) / 1000 / min(devices[d]["speed"] for d in team)
            )
            for other, cut in ((s - 1, cuts[s]), (s + 1, cuts[s + 1])):
                if 0 <= other < len(teams):
                    seconds += 2 * crossing[cut] / min(map(rate, team, teams[other]))
            if len(team) > 1:
                link = min(rate(a, b) for a, b in itertools.combinations(team, 2))
                seconds += 2 * (len(team) - 1) / len(team) * weights / link / microbatches
            in_flight = microbatches if schedule == "gpipe" else min(microbatches, len(teams) - s)
            needed = 3 * weights + in_flight * (crossing[cuts[s]] + sum(layer["output"] for layer in layers))
            room = min(float(devices[d].get("memory", "inf MB").split()[0]) * 1e6 for d in team)
            slowest, missing = max(slowest, seconds), max(missing, needed - room)
        return slowest, missing

    return cost


def brute_force(model, cluster, microbatches=4, schedule="1f1b", replicas=1, stages=None):
    """The least time of the slowest stage (infinite if nothing fits), and the fewest bytes missing."""
    cost, names = judge(model, cluster, microbatches, schedule), [each["name"] for each in cluster["devices"]]
    results = [
        cost((0, *inner, len(model)), [order[s * replicas : (s + 1) * replicas] for s in range(count)])
        for count in ([stages] if stages else range(1, len(names) // replicas + 1))
        for inner in itertools.combinations(range(1, len(model)), count - 1)
        for order in itertools.permutations(names, count * replicas)
    ]
    fitting = [seconds for seconds, missing in results if missing <= 0]
    return min(fitting, default=math.inf), min(missing for _, missing in results)
