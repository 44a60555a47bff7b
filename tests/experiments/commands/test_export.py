"""Runs in pandas, in CSV and in TensorBoard."""

import csv
import io

import pytest

from gradwire import ConfigError
from gradwire_experiments import load_runs
from report_logs import command, write


@pytest.fixture
def runs(tmp_path):
    write(
        tmp_path / "runs",
        [0.25, 0.5],
        name="a",
        validation=[0.125, 0.75],
        config={"cohort": 3, "personal": ["x"]},
    )
    write(
        tmp_path / "runs",
        [0.375],
        name="=b,\r",
        aggregator={"name": "@x"},
        sent=10,
        status="running",
        seed=2**63 - 1,
    )
    write(tmp_path / "runs", [], name="c", status="failed")
    return tmp_path / "runs"


def test_a_data_frame_has_each_evaluation_with_its_run_its_totals_and_its_config(runs):
    frame = load_runs(runs)
    columns = ["run", "status", "round", "top1_accuracy", "total_bytes_up", "total_modelled_seconds", "seed"]
    assert frame[columns].values.tolist() == [
        ["=b,\r", "killed", 2, 0.375, 20, 1.0, 2**63 - 1],
        ["a", "finished", 2, 0.25, 32_000, 1.0, 0],
        ["a", "finished", 4, 0.5, 64_000, 2.0, 0],
    ]
    assert list(frame["aggregator.name"]) == ["@x", "mean", "mean"] and frame["method"][0] == "@x"
    assert frame.groupby("personal")["top1_accuracy"].max().to_dict() == {'["x"]': 0.5}

    train = load_runs(runs / "a", table="train")
    assert train[["bytes_up", "total_bytes_up", "cohort", "config.cohort"]].values.tolist()[2] == [
        16_000,
        48_000,
        4,
        3,
    ]
    each = load_runs(runs, table="runs").set_index("run")
    assert each["round"].to_dict() == {"=b,\r": 2, "a": 4, "c": 0} and each["top1_accuracy"]["a"] == 0.5
    assert load_runs(runs, table="clients").empty
    with pytest.raises(ConfigError, match='Did you mean "train"'):
        load_runs(runs, table="trian")


def test_csv_keeps_the_numbers_and_has_no_formula(runs, tmp_path):
    command("export", runs, "--csv", tmp_path / "new/eval.csv")
    with (tmp_path / "new/eval.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(row["run"], row["aggregator.name"], row["top1_accuracy"]) for row in rows] == [
        ("'=b,\r", "'@x", "0.375"),
        ("a", "mean", "0.25"),
        ("a", "mean", "0.5"),
    ]
    assert len(list(csv.DictReader(io.StringIO(command("export", runs / "a", "--table", "train"))))) == 4


def test_tensorboard_reads_each_run_once_however_often_it_is_exported(runs, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for _ in range(2):
        command("export", runs, "--tensorboard", tmp_path / "events")
    assert sorted(path.name for path in (tmp_path / "events").iterdir()) == ["=b,\r", "a"]
    events = EventAccumulator(str(tmp_path / "events/a")).Reload()

    def series(tag):
        return [(event.step, event.wall_time, event.value) for event in events.Scalars(tag)]

    assert series("test/top1_accuracy") == [(2, 1.0, 0.25), (4, 2.0, 0.5)]
    assert series("validation/top1_accuracy") == [(2, 1.0, 0.125), (4, 2.0, 0.75)]
    assert series("total/bytes_up") == [(n, n / 2, 16_000 * n) for n in (1, 2, 3, 4)]
