"""Error feedback, EF21 and DIANA."""

import math

import numpy as np
import pytest
import torch

from aggregation import LAYOUT, build, descend, distance, gaussian, vectors
from gradwire import Aggregator, ConfigError, Diverged, Layout, Settings
from gradwire.testing import Rig


def test_error_feedback_sends_the_residual_after_a_restart():
    rig, rule = Rig(), build("topk", k=1, feedback="ef")
    assert rig.aggregate(rule, vectors([2, 1], [1, 4])).tolist() == [1, 2]
    assert rig.restarted().aggregate(rule, vectors([0, 0], [0, 0])).tolist() == [0.5, 0.5]


def test_a_later_learning_rate_applies_to_the_residual():
    rig, rule = Rig(), build("topk", k=1, feedback="ef")
    moved = -1 * rig.aggregate(rule, vectors([2, 1])) - 0.1 * rig.aggregate(rule, vectors([0, 0]))
    assert moved.tolist() == pytest.approx([-2, -0.1])


@pytest.mark.parametrize(
    "inner",
    [
        {"name": "topk", "k": 20},
        {"name": "topk", "k": 60, "values": {"name": "randk", "ratio": 0.45}},
        {"name": "powersgd", "rank": 1},
        {"name": "global_topk", "k": 20},
        {"name": "global_randk", "ratio": 0.5, "values": "multiscale_qsgd"},
        {"name": "maxnorm_qsgd", "bits": 2, "rounding": "nearest"},
    ],
    ids=lambda inner: inner["name"],
)
def test_error_feedback_delivers_everything_in_the_end(inner):
    rig, rule, weights = Rig(), build(**inner, feedback="ef"), [3, 1, 4, 1, 5]
    updates = gaussian(5, LAYOUT.size)
    rounds = [updates] + [[LAYOUT.zeros()] * 5] * 30
    delivered = sum(rig.aggregate(rule, each, weights=weights, layout=LAYOUT) for each in rounds)
    np.testing.assert_allclose(delivered, np.average(np.stack(updates), 0, weights), atol=1e-4)


def test_a_robust_rules_rand_k_is_unscaled_under_error_feedback():
    rig, rule = Rig(), build("median", compressor={"name": "randk", "k": 1}, feedback="ef")
    rounds = [vectors([1, 2, 3, 4])] + [vectors([0, 0, 0, 0])] * 40
    assert sum(rig.aggregate(rule, each) for each in rounds).tolist() == [1, 2, 3, 4]


def test_an_absent_worker_keeps_its_residual():
    rig, rule, zero = Rig(), build("topk", k=1, feedback="ef"), torch.zeros(2)
    rig.aggregate(rule, vectors([2, 1], [1, 4]))
    assert rig.aggregate(rule, {1: zero}).tolist() == [1, 0]
    assert rig.aggregate(rule, {0: zero}).tolist() == [0, 1]


@pytest.mark.parametrize("feedback", ["ef", "ef21", "diana"])
def test_a_worker_that_diverges_stops_the_round_and_spoils_no_state(feedback):
    rig, rule, x = Rig(), build("qsgd", feedback=feedback), torch.tensor([1.0, 0.3])

    def update(worker):
        if worker == 1:
            raise Diverged(3, worker)
        return x

    for _ in range(2):
        rig.aggregate(rule, [x, x])
    before = dict(rig.host.worker_state.dump())
    with pytest.raises(Diverged, match="round 3: worker 1"):
        rule.aggregate(rig.begin_round([0, 1]), update, Layout.flat(2))
    assert [data == before[key] for key, data in rig.host.worker_state.dump() if key[1] == 1] == [True]


def test_ef21_gives_the_mean_estimate_of_the_whole_population():
    rig, rule, weights = Rig(), build("topk", k=1, feedback="ef21"), [1, 3, 4]
    (a, b, c), results = vectors([8, 4], [0, -8], [2, 6]), []
    for updates in ({0: a, 1: b}, {0: a}, {2: c}, {1: b, 2: c}):
        results.append(rig.aggregate(rule, updates, weights=weights).tolist())
    # The estimates: [8, 0], [0, -8] and 0; the first becomes [8, 4]; the last [0, 6], and then [2, 6].
    assert results == [[1, -3], [1, -2.5], [1, 0.5], [2, 0.5]]


def test_diana_adds_the_cohorts_differences_to_the_populations_shift():
    rig, rule, weights = Rig(), build("mean", feedback={"name": "diana", "alpha": 0.5}), [1, 3, 4]
    (a, b, c), results = vectors([8], [16], [4]), []
    for updates in ({0: a, 1: b}, {0: a}, {2: c}):
        results.append(rig.aggregate(rule, updates, weights=weights).item())
    # The shifts: 4, 8 and 0, with the mean 3.5; then the first is 6, and the mean 3.75.
    assert results == [14, 3.5 + (8 - 4), 3.75 + 4]


@pytest.mark.parametrize("cohort", [None, 2])
@pytest.mark.parametrize(
    ("inner", "feedback"),
    [
        ({"name": "topk", "k": 3}, "ef21"),
        ({"name": "global_topk", "k": 3}, "ef21"),
        ({"name": "randk", "k": 3}, "diana"),
        ({"name": "maxnorm_qsgd", "bits": 1}, {"name": "diana", "alpha": 0.5}),
    ],
    ids=["topk-ef21", "global_topk-ef21", "randk-diana", "maxnorm-diana"],
)
def test_a_constant_rate_reaches_the_exact_optimum_only_with_feedback(inner, feedback, cohort):
    centres, weights = gaussian(4, 6), [1, 2, 3, 6]
    keys = {"lr": 0.1, "weights": weights, "cohort": cohort}
    assert (
        distance(descend(build(**inner, feedback=feedback), centres, rounds=150, **keys), centres, weights)
        < 1e-3
    )
    assert distance(descend(build(**inner), centres, rounds=60, **keys), centres, weights) > 5e-2


def test_ef21_converges_where_top_1_diverges():
    """Example 1 of Beznosikov et al. (2020): a worker with the row a has the loss ⟨a, x⟩² + |x|² / 4."""
    rows, ends = vectors([-3, 2, 2], [2, -3, 2], [2, 2, -3]), {}
    for feedback in ("none", "ef21"):
        rig, rule, x = Rig(), build("topk", k=1, feedback=feedback), torch.ones(3)
        for _ in range(200):
            x = x - 0.02 * rig.aggregate(rule, [2 * a.dot(x) * a + x / 2 for a in rows])
        ends[feedback] = x
    assert ends["none"].tolist() == pytest.approx([(1 + 11 * 0.02 / 6) ** 200] * 3, rel=1e-3)
    assert ends["ef21"].norm() < 0.05


def test_dianas_default_rate_suits_a_sparse_rand_k():
    rig, rule, updates = Rig(), build("randk", ratio=0.02, feedback="diana"), gaussian(1, 500)
    errors = [(rig.aggregate(rule, updates) - updates[0]).norm() for _ in range(300)]
    assert errors[-1] < errors[0] / 5


@pytest.mark.parametrize(
    ("rule", "norm"),
    [
        ({"name": "topk", "k": 1, "feedback": "ef"}, (5 + math.sqrt(2)) / 2),
        ({"name": "topk", "k": 1, "feedback": "ef21"}, (5 + math.sqrt(2)) / 2),
        ({"name": "dgc", "ratio": 0.3}, (5 + math.sqrt(2)) / 2),
        ({"name": "mean", "feedback": "diana"}, 0),
        ({"name": "mean", "feedback": "ef"}, 0),
    ],
)
def test_the_residuals_norm_is_logged_on_request(rule, norm):
    for diagnostics, logged in ((False, {}), (True, {"residual_norm": pytest.approx(norm)})):
        rig = Rig()
        rig.host.diagnostics = diagnostics
        rig.aggregate(Settings(aggregator=rule).aggregator, vectors([9, 3, 4], [1, 2, 1]))
        assert rig.logged == logged


@pytest.mark.parametrize("feedback", ["ef", "ef21", "diana"])
def test_feedback_costs_no_bytes(feedback):
    plain, wrapped = Rig(), Rig()
    plain.aggregate(Aggregator.build("qsgd"), gaussian(2, 512))
    wrapped.aggregate(build("qsgd", feedback=feedback), gaussian(2, 512))
    assert plain.bytes_up == wrapped.bytes_up == 2 * (4 + 512 * 5 // 8)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"name": "topk", "feedback": "diana"}, "aggregator.feedback: .* needs an unbiased rule"),
        ({"name": "maxnorm_qsgd", "rounding": "nearest", "feedback": "diana"}, "needs an unbiased rule"),
        ({"name": "randk", "scaled": True, "feedback": "ef"}, "aggregator.scaled: .* would diverge"),
        ({"name": "global_randk", "scaled": True, "feedback": "ef21"}, "aggregator.scaled: .* would diverge"),
        (
            {"name": "median", "compressor": {"name": "randk", "scaled": True}, "feedback": "ef"},
            "aggregator.compressor: .* would diverge",
        ),
        ({"name": "median", "feedback": "ef21"}, "aggregator.feedback: .* median does not give"),
        ({"name": "qsgd", "feedback": {"name": "diana", "alpha": 2}}, "aggregator.feedback.alpha"),
    ],
)
def test_a_pairing_that_makes_no_sense_is_refused(rule, message):
    with pytest.raises(ConfigError, match=message):
        Settings(aggregator=rule)
