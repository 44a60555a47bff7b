"""Runs that a release stored, halfway through, open and resume in every later one. Never make these files again."""

import json
import shutil

import h5py
import numpy as np
import pytest
import torch

from gradwire import read_log
from gradwire.storage.files import FORMAT_VERSION
from gradwire_experiments import load_runs, run
from report_logs import command, report
from stored_runs import ROUNDS, RUNS, STOPPED_AFTER, STORED, files_in

FOLDERS = [STORED / f"format-{version}" / name for version in range(1, FORMAT_VERSION + 1) for name in RUNS]
# Rank-1 factors of an 8 × 6 and a 3 × 8 matrix, and 27 other entries; the change, its control and BatchNorm's buffers.
BYTES_UP = {"powersgd": 4 * 4 * (14 + 11 + 27), "scaffold": 3 * (2 * 4 * 99 + 4 * 16 + 8)}


@pytest.fixture(params=FOLDERS, ids=lambda folder: f"{folder.parent.name}-{folder.name}")
def stored(request, tmp_path):
    return request.param, shutil.copytree(request.param, tmp_path / "run")


@pytest.mark.parametrize("lost", [None, "metrics.h5", "journal.log"])
def test_its_log_opens_whole(stored, lost):
    original, folder = stored
    if lost:
        (folder / lost).unlink()
    log = read_log(folder)
    assert log.status == "interrupted"
    assert list(log.tables["train"]["bytes_up"]) == STOPPED_AFTER * [BYTES_UP[original.name]]
    with h5py.File(original / "metrics.h5") as file:
        for table, columns in file.items():
            for name, column in columns.items():
                values = column.asstr()[()] if column.dtype == object else column[()]
                np.testing.assert_array_equal(log.tables[table][name], values)


def test_the_commands_read_it(stored):
    _, folder = stored
    seconds = read_log(folder).tables["train"]["modelled_seconds"].sum()
    assert json.loads(command("timing", folder, "--json"))["total_seconds"] == pytest.approx(seconds)
    assert [row["runs_unfinished"] for row in report(folder)[0].values()] == [1]
    assert list(load_runs(folder, table="train")["round"]) == list(range(1, STOPPED_AFTER + 1))


def test_it_resumes_from_its_own_config_to_the_weights_of_an_unbroken_run(stored):
    original, folder = stored
    before = read_log(folder).tables["train"]["seconds"]
    moved = f"model={{name='{STORED / 'network.py'}:tiny'}}", files_in(STORED)[-1]
    train = run(folder / "config.toml", moved, out=folder).tables["train"]
    assert len(train["round"]) == ROUNDS and list(train["seconds"][:STOPPED_AFTER]) == list(before)

    # To rounding, since the processor and PyTorch may be others.
    losses = json.loads(original.with_suffix(".json").read_text())["losses"]
    assert list(train["cross_entropy_loss"]) == pytest.approx(losses, rel=1e-4)
    weights = torch.load(folder / "model.pt"), torch.load(original.with_suffix(".pt"))
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-5)
