"""A run is extended only if its first rounds do not depend on its length."""

from contextlib import nullcontext
from dataclasses import dataclass

import pytest

from gradwire import ConfigError
from gradwire.testing.folders import differences
from gradwire_algorithms import SGD
from gradwire_experiments import run, run_sweep
from own_plugins import TINY, save_plugin
from report_logs import report

pytestmark = pytest.mark.usefixtures("own_folder")


@pytest.mark.parametrize(
    ("key", "schedule"), [("schedule", "cosine"), ("schedule", "step"), ("server_schedule", "one_cycle")]
)
def test_a_schedule_that_follows_the_runs_length_is_extended_only_with_its_length(key, schedule):
    table = TINY | {"rounds": 4, "algorithm": {"name": "fedavg", key: schedule}}
    run(table, out="run")
    for lengths in ({}, {f"algorithm.{key}.length": 8}):
        with pytest.raises(ConfigError, match=rf"set algorithm\.{key}\.length = 4\. To train on the new one"):
            run(table, {"rounds": 8} | lengths, out="run")
    longer = {"rounds": 8, f"algorithm.{key}.length": 4}
    assert differences(run(table, longer, out="run").folder, run(table, longer, out="fresh").folder) == []


def test_a_schedule_that_does_not_follow_the_runs_length_needs_none():
    table = TINY | {"algorithm": {"schedule": {"name": "step", "at": [1, 3]}}}
    run(table, out="run")
    assert differences(*(run(table, ["rounds=5"], out=out).folder for out in ("run", "fresh"))) == []


def test_a_sweep_is_extended_only_with_its_schedules_length():
    sweep = TINY | {"algorithm": {"schedule": "cosine"}, "sweep": {"seed": [0]}}
    run_sweep(sweep, out="out", procs=1)
    with pytest.raises(ConfigError, match=r"set algorithm\.schedule\.length = 2"):
        run_sweep(sweep, ["rounds=4"], out="out", procs=1)
    run_sweep(sweep, ["rounds=4", "algorithm.schedule.length=2", "sweep.seed=[0,1]"], out="out", procs=1)
    assert [(row["seeds"], row["rounds"]) for row in report("out")[0].values()] == [(2, 4)]


@dataclass(frozen=True, kw_only=True)
class Fading(SGD):
    def rate(self, sim):
        return self.lr * (1 - sim.round / (sim.horizon + 1))


def test_an_algorithm_that_reads_the_runs_length_is_not_extended():
    run(TINY | {"algorithm": Fading()}, out="run")
    with pytest.raises(ConfigError, match=r"cannot change its length, which .*test_extending\.py reads"):
        run(TINY | {"algorithm": Fading(), "rounds": 3}, out="run")


@pytest.mark.parametrize(
    ("line", "reads"),
    [
        ("return factor() / arguments[0].rounds if False else factor()", True),
        ("return factor()  # not sim.rounds or sim.horizon", False),
    ],
)
def test_any_plugin_that_reads_the_runs_length_is_not_extended_but_one_that_mentions_it_is(
    line, reads, tmp_path
):
    table = save_plugin(tmp_path, lazily=line.replace("return", "_ ="))
    run(table, out="run")
    with pytest.raises(ConfigError, match="cannot change its length") if reads else nullcontext():
        assert run(table | {"rounds": 3}, out="run").attributes["model_round"] == 3
