"""The planner, against brute force, PipeDream's figures and closed forms."""

import itertools
import math
import os
from pathlib import Path

import pytest

from gradwire import ConfigError
from gradwire.pipeline.pipedream import parse_pipedream
from gradwire_algorithms.planning import bounds, parmesan
from gradwire_algorithms.planning.cluster import Cluster
from gradwire_experiments.planning import planner
from gradwire_experiments.planning.plans import _steps
from gradwire_experiments.planning.profiles import read_profile
from planning_oracle import brute_force, judge, pipedream_text, random_case


def plan(model, cluster, microbatches=4, **options):
    graph = parse_pipedream(pipedream_text(model), "case")
    return planner.plan(graph, Cluster.build(cluster), microbatches=microbatches, **options)


def equal_devices(count, **keys):
    return {"devices": [{"name": f"d{n}", "speed": 1.0, **keys} for n in range(count)], "links": []}


def uniform(layers, ms=(1, 2), output=0, weights=0):
    return [{"ms": ms, "output": output, "weights": weights, "reads": {n - 1} - {-1}} for n in range(layers)]


def assert_true_to_its_stages(found, model, cluster):
    cuts = [0, *itertools.accumulate(stage["operators"] for stage in found.stages)]
    teams = [stage["devices"] for stage in found.stages]
    seconds, missing = judge(model, cluster, found.microbatches, found.schedule)(cuts, teams)
    assert cuts[-1] == len(model) and len({*itertools.chain(*teams)}) == len(teams) * found.replicas
    assert found.bottleneck_seconds == pytest.approx(seconds, rel=1e-9) and missing <= 0


@pytest.mark.parametrize(
    ("seeds", "layers", "devices", "memory", "options"),
    [
        (30, 6, 4, False, {}),
        (25, 6, 4, True, {}),
        (15, 6, 4, True, {"schedule": "gpipe", "microbatches": 2}),
        (15, 7, 4, True, {"stages": 3, "microbatches": 2}),
        (15, 5, 5, True, {"replicas": 2}),
        (5, 4, 6, False, {"replicas": 2}),
        (3, 4, 6, False, {"replicas": 3}),
        (2, 4, 8, True, {}),
        (5, 1, 2, False, {}),
    ],
)
def test_the_plan_equals_brute_force(seeds, layers, devices, memory, options):
    for seed in range(seeds):
        model, cluster = random_case(seed, layers, devices, memory)
        seconds, missing = brute_force(model, cluster, **options)
        if seconds == math.inf:
            with pytest.raises(parmesan.DoesNotFit) as error:
                plan(model, cluster, **options)
            assert missing <= error.value.missing_bytes <= missing * 1.001, seed
            continue
        found = plan(model, cluster, **options)
        assert found.optimal and found.bottleneck_seconds == pytest.approx(seconds, rel=1e-8), seed
        assert_true_to_its_stages(found, model, cluster)


@pytest.mark.parametrize("memory", [False, True])
def test_an_inexact_plan_is_valid_and_its_bound_is_one(memory, monkeypatch):
    monkeypatch.setattr(parmesan, "_width", lambda problem: 2)
    monkeypatch.setattr(bounds, "_MOST_SETS", 9)
    unproven = 0
    for seed in range(15):
        model, cluster = random_case(seed, 6, 4, memory)
        seconds, _ = brute_force(model, cluster)
        if seconds < math.inf:
            found = plan(model, cluster, k=3)
            assert found.lower_bound_seconds <= seconds * (1 + 1e-8) and found.clusters == 3, seed
            assert_true_to_its_stages(found, model, cluster)
            unproven += not found.optimal
    assert unproven


def test_many_unequal_devices_find_the_one_good_path(monkeypatch):
    monkeypatch.setattr(parmesan, "_STATES", 256)
    path = [f"d{5 * n % 12}" for n in range(12)]
    links = [{"between": pair, "bandwidth": "8 Gbit/s"} for pair in itertools.pairwise(path)]
    found = plan(uniform(24, output=10**5), equal_devices(12) | {"bandwidth": "8 Mbit/s", "links": links})
    assert [stage["devices"][0] for stage in found.stages] in (path, path[::-1])
    assert found.bottleneck_seconds == pytest.approx(2 * 0.003 + 2 * 2 * 1e5 / 1e9)


@pytest.mark.parametrize(
    ("name", "ms"),
    {"alexnet": 28.721, "vgg16": 216.450, "resnet18": 69.523, "resnet50": 111.497, "gnmt": 25.868}.items(),
)
def test_four_equal_devices_give_pipedreams_own_result(name, ms):
    if not (folder := os.environ.get("GRADWIRE_TEST_PIPEDREAM")):
        pytest.skip("GRADWIRE_TEST_PIPEDREAM does not name a folder with PipeDream's profiles, as NAME.txt")
    found = planner.plan(read_profile(Path(folder, f"{name}.txt")), Cluster.build(equal_devices(4)))
    assert 1000 * found.bottleneck_seconds == pytest.approx(ms, abs=1e-6)


def test_a_model_that_does_not_fit_takes_more_devices_though_they_are_slower():
    model, slow = uniform(4, output=10**6, weights=10**7), {"bandwidth": "8 Mbit/s"}
    assert len(plan(model, equal_devices(4) | slow).stages) == 1
    assert len(plan(model, equal_devices(4, memory="70 MB") | slow).stages) == 2
    assert len(plan(model, equal_devices(4, memory="70 MB") | slow, optimizer="adam").stages) == 4
    # The second of four stages: 30 MB of state, and three micro-batches of 1 MB received and 1 MB kept.
    with pytest.raises(ConfigError, match="6 MB is missing on each device"):
        plan(model, equal_devices(4, memory="30 MB"))


def test_a_device_that_gains_nothing_is_left_unused():
    model = uniform(3)
    model[0]["ms"] = (4, 5)
    assert len(plan(model, equal_devices(3)).unused_devices) == 1


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
@pytest.mark.parametrize("microbatches", [2, 9])
def test_equal_stages_have_the_bubble_of_the_papers(schedule, microbatches):
    found = plan(uniform(4), equal_devices(4), microbatches, schedule=schedule)
    assert found.bubble == pytest.approx(3 / (microbatches + 3))
    assert found.batch_seconds == pytest.approx(0.003 * (microbatches + 3))
    for number, stage in enumerate(found.stages):
        changes = [1 if step.kind == "forward" else -1 for step in found.steps() if step.stage == number]
        assert max(itertools.accumulate(changes)) == stage["in_flight"]


def test_1f1b_by_hand():
    stage = {"forward_seconds": 1, "backward_seconds": 2, "transfer_seconds": 0}
    steps = _steps("1f1b", 3, [stage | {"all_reduce_seconds": seconds} for seconds in (5, 0)])
    assert [(step.kind[0], step.start) for step in steps] == [
        *[("f", 0), ("f", 1), ("b", 4), ("f", 6), ("b", 7), ("b", 10), ("a", 12)],
        *[("f", 1), ("b", 2), ("f", 4), ("b", 5), ("f", 7), ("b", 8)],
    ]


def test_replicas_pay_a_ring_all_reduce_once_a_batch():
    found = plan(uniform(1, weights=44_695_848), equal_devices(16) | {"bandwidth": "1 Gbit/s"}, replicas=16)
    assert found.batch_seconds == pytest.approx(4 * 0.003 + 0.670, abs=5e-4)


def test_a_profile_is_ordered_by_node_number_and_its_inputs_take_no_time():
    def node(number, name, size="0"):
        times = "forward_compute_time=1.5, backward_compute_time=2"
        return f"node{number} -- {name} -- {times}, activation_size={size}, parameter_size=0.000\n"

    text = node(10, "Add") + node(9, "LSTM(2, 3)", "[8.0; 4.0]") + node(2, "ReLU()") + node(11, "Input0")
    graph = parse_pipedream(text + "\tnode9 -- node10\n\tnode11 -- node2", "case")
    assert [each.name for each in graph.operators] == [
        "node9 LSTM",
        "node10 Add",
        "node11 Input0",
        "node2 ReLU",
    ]
    assert [each.forward_seconds for each in graph.operators] == [0.0015, 0.0015, 0, 0.0015]
    assert graph.edges[0].nbytes == 12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text + "\n\tnode3 -- node1", "cycle"),
        (lambda text: text + "\n\tnode3 -- node7", "line 6: no line describes node7"),
        (lambda text: text + "\n" + text, "line 6: node3 is described twice"),
        (lambda text: text.replace("time=1,", "time=nan,"), "line 1: forward_compute_time must be a number"),
        (lambda text: text.replace("time=1,", "time=1,5,"), "not '1,5'"),
        (lambda text: text.replace(", parameter_size=0", ""), "node3 has no parameter_size"),
        (lambda text: text.partition("\t")[0], "no edges"),
        (lambda text: "", "no nodes"),
    ],
)
def test_a_bad_profile_is_refused(change, message):
    with pytest.raises(ConfigError, match=message):
        parse_pipedream(change(pipedream_text(uniform(3))), "case")


def link(*between, bandwidth="1 Gbit/s"):
    return {"between": between, "bandwidth": bandwidth}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"devices": []}, "from 1 to 256 devices"),
        ({"devices": [{"name": "a"}, {"name": "a"}]}, 'two are named "a"'),
        ({"devices": [{"name": "a", "speed": 0}]}, "devices.speed"),
        ({"devices": [{"name": "a", "memory": 16}]}, "devices.memory: 16 has no unit"),
        ({"devices": [{"name": "a", "memory": "0 GB"}]}, "at least 1 B"),
        ({"bandwidth": "0 Gbit/s"}, "at least 1 B/s"),
        ({"bandwith": "1 Gbit/s"}, 'Did you mean "bandwidth"'),
        ({"links": [link("d0", "D1")]}, 'no device "D1". Did you mean "d1"'),
        ({"links": [link("d0", "d0")]}, "different devices"),
        ({"links": [link("d0", "d1"), link("d1", "d0", bandwidth="2 Gbit/s")]}, "linked twice"),
    ],
)
def test_a_bad_cluster_is_refused(change, message):
    with pytest.raises(ConfigError, match=message):
        Cluster.build(equal_devices(2) | change)


def test_the_link_with_the_shorter_list_decides():
    links = [link("d2", "d1", bandwidth="2 B/s"), link("d1", "d2", "d3", bandwidth="3 B/s")]
    rates = Cluster.build(equal_devices(4) | {"bandwidth": "1 B/s", "links": links}).bandwidths()
    assert (rates[0, 1], rates[1, 2], rates[3, 1]) == (1, 2, 3) and (rates == rates.T).all()
