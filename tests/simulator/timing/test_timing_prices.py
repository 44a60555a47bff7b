"""Each kind of collective on each topology, against closed forms."""

import math

import pytest
from pytest import approx

from timing_rounds import MB, clock, collective, prices, seconds

RESNET18 = 11_173_962
COUNTS = [2, 3, 4, 5, 8, 13, 16]


def test_resnet18_on_sixteen_workers_at_a_gigabit():
    gigabit = clock(bandwidth="1 Gbit/s", latency=0)
    dense = seconds(gigabit, collective("all_reduce", 4 * RESNET18, 4 * RESNET18, workers=16))
    powersgd = seconds(gigabit, collective("all_reduce", 329_040, 329_040, workers=16))
    topk = seconds(gigabit, collective("all_gather", 8 * round(RESNET18 / 100), workers=16))
    assert (round(dense, 3), round(powersgd, 4), round(topk, 3)) == (0.670, 0.0049, 0.107)
    assert dense / topk == approx(6.25, abs=1e-4)


@pytest.mark.parametrize("w", COUNTS)
def test_rings_and_trees_cost_what_the_textbook_says(w):
    """Thakur, Rabenseifner and Gropp (2005): the ring, the binomial tree and Bruck's all-gather."""
    reduce, gather = collective("all_reduce", MB, MB, workers=w), collective("all_gather", MB, workers=w)
    steps = math.ceil(math.log2(w))
    expected = {
        "ring": (2 * (w - 1) * (0.001 + 1 / w), (w - 1) * 1.001),
        "tree": (2 * steps * 1.001, steps * 0.001 + w - 1),
    }
    for topology, (reducing, gathering) in expected.items():
        assert seconds(clock(topology=topology), reduce) == approx(reducing)
        assert prices(clock(topology=topology), reduce) == approx((reducing, 2 * (w - 1) * MB))
        assert prices(clock(topology=topology), gather) == approx((gathering, w * (w - 1) * MB))


@pytest.mark.parametrize("topology", ["ring", "tree", "two_level"])
@pytest.mark.parametrize("kind", ["all_reduce", "all_gather"])
def test_one_worker_has_nobody_to_talk_to(topology, kind):
    assert seconds(clock(topology=topology), collective(kind, MB, MB, workers=1)) == 0


def test_a_sum_of_integers_comes_back_wider():
    packed = collective("all_reduce", MB, 2 * MB, workers=4)
    assert prices(clock(), packed) == approx((0.006 + 3 / 4 + 6 / 4, 9 * MB))
    # Up the tree: 1 -> 0 and 3 -> 2 carry terms, then 2 -> 0 a sum. Three sums come down, in two steps.
    assert prices(clock(topology="tree"), packed) == approx((0.004 + 1 + 2 + 2 * 2, (4 + 6) * MB))
    # Of three nodes, 1 and 2 are both leaves.
    assert prices(clock(topology="tree"), collective("all_reduce", MB, 2 * MB, workers=3))[1] == 6 * MB


def test_the_worker_that_sends_least_receives_most():
    assert seconds(clock(), collective("all_gather", [MB, 2 * MB, 4 * MB])) == approx(0.002 + 6)


def test_the_slower_direction_sets_the_pace_of_a_ring():
    reduce = collective("all_reduce", MB, MB, workers=2)
    assert seconds(clock(uplink="0.25 MB/s", downlink="9 MB/s"), reduce) == approx(4.002)


@pytest.mark.parametrize("topology", ["ring", "tree", "star", "two_level"])
def test_workers_in_step_need_no_broadcast(topology):
    model, extra = collective("model", 0, MB, workers=4), collective("broadcast", 0, MB, workers=4)
    assert seconds(clock(topology=topology), model, extra) == 0


@pytest.mark.parametrize("w", [1, *COUNTS])
def test_a_sampled_cohort_talks_to_a_server(w):
    model = collective("model", 0, MB, workers=w)
    reduce, gather = collective("all_reduce", MB, MB, workers=w), collective("all_gather", MB, workers=w)
    ring, tree, steps = clock(), clock(topology="tree"), math.ceil(math.log2(w + 1))
    for each in (model, reduce):
        assert prices(ring, each, in_step=False) == approx((w * 0.001 + 1, w * MB))
        assert prices(tree, each, in_step=False) == approx((steps * 1.001, w * MB))
    along, up = sum(range(1, w + 1)), sum(f"{node:b}".count("1") for node in range(1, w + 1))
    assert prices(ring, gather, in_step=False) == approx((w * 0.001 + w, along * MB))
    assert prices(tree, gather, in_step=False) == approx((steps * 0.001 + w, up * MB))


@pytest.mark.parametrize(("w", "up", "down"), [(2, 2, 0.25), (10, 2, 1), (20, 2, 2), (50, 5, 5)])
def test_the_servers_link_saturates(w, up, down):
    star = clock(topology="star", uplink="0.5 MB/s", downlink="4 MB/s", server_bandwidth="10 MB/s")
    reduce = collective("all_reduce", MB, MB, workers=w)
    assert prices(star, reduce) == approx((0.002 + up + down, 2 * w * MB))
    assert seconds(star, reduce) == approx(0.002 + up + down)


def test_a_star_decodes_on_the_server_and_sends_the_model():
    model, sparse = collective("model", 0, 10 * MB, workers=4), collective("all_gather", MB, workers=4)
    assert seconds(clock(topology="star"), model, sparse) == approx(0.002 + 40 + 4)
    assert seconds(clock(), model, sparse) == approx(0.003 + 3)


def test_a_compressed_downlink_replaces_the_model():
    round = [
        collective("model", 0, 10 * MB, workers=4),
        collective("all_reduce", 10 * MB, 10 * MB, workers=4),
        collective("downlink", 0, MB, workers=4),
    ]
    assert seconds(clock(topology="star"), *round) == approx(0.002 + 40 + 4)


def test_neighbours_exchange_at_once():
    gossip = collective("exchange", 2 * MB, 2 * MB, workers=8)
    assert prices(clock(), gossip) == prices(clock(topology="tree"), gossip) == approx((2.001, 16 * MB))
    assert seconds(clock(topology="star"), gossip) == approx(2 * 16.001)
    hub = collective("exchange", [3 * MB, MB, MB, MB], [3 * MB, MB, MB, MB])
    assert seconds(clock(downlink="0.5 MB/s"), hub) == approx(6.001)
    assert seconds(clock(), collective("exchange", 0, 0, workers=3)) == 0


def two_level(per_node):
    return clock(
        topology="two_level", workers_per_node=per_node, node_bandwidth="100 MB/s", node_latency="10 us"
    )


def test_two_levels_are_a_ring_of_rings():
    """Three nodes of four workers."""
    within, between = 6 * 1e-5 + 2 * 3 / 4 / 100, 4 * 0.001 + 2 * 2 / 3
    reduce = collective("all_reduce", MB, MB, workers=12)
    assert prices(two_level(4), reduce) == approx((within + between, 4 * MB))
    collect, cross, deal = 3e-5 + 3 / 100, 0.002 + 8, 3e-5 + 8 / 100
    gather = collective("all_gather", MB, workers=12)
    assert prices(two_level(4), gather) == approx((collect + cross + deal, 24 * MB))
    model = collective("model", 0, MB, workers=12)
    assert seconds(two_level(4), model, in_step=False) == approx(0.003 + 1 + 3e-5 + 1 / 100)
    assert seconds(two_level(4), collective("exchange", MB, MB, workers=12)) == approx(4.001)


@pytest.mark.parametrize("kind", ["all_reduce", "all_gather", "exchange"])
def test_two_levels_become_one_at_either_extreme(kind):
    each = collective(kind, MB, 2 * MB, workers=6)
    assert seconds(two_level(1), each) == approx(seconds(clock(), each))
    assert seconds(two_level(6), each) == approx(seconds(clock(bandwidth="100 MB/s", latency="10 us"), each))


def test_a_sampled_worker_stays_on_its_own_node():
    scattered = collective("all_reduce", MB, MB, workers=[0, 1, 2, 9])
    assert seconds(two_level(4), scattered, in_step=False) == approx(0.002 + 1 + 2e-5 + 1 / 100)
