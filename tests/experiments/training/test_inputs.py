"""A result belongs to its data, its code and its other files."""

import json
import os
import re
import shutil
import sys
import time

import numpy as np
import pytest
import tomli_w
from PIL import Image
from typer.testing import CliRunner

from gradwire import ConfigError, DataError, read_log
from gradwire.data import Source, file_digests, image_files
from gradwire.testing.folders import differences
from gradwire_experiments import run, run_sweep
from gradwire_experiments.cli import app
from gradwire_experiments.config import syntax
from launching import Job
from own_plugins import PLUGIN, TINY, save_plugin, set_factor
from report_logs import command, report

pytestmark = pytest.mark.usefixtures("own_folder")


DATASETS = """
import numpy as np, torch
from torch.utils.data import TensorDataset

class Listed(TensorDataset):
    def __init__(self, x, y):
        super().__init__(x, y)
        self.targets = y

class Stored(Listed):
    def __init__(self, x, y):
        super().__init__(x, y)
        self.data = x * 0

def load(path, kind):
    arrays = {key: torch.from_numpy(value) for key, value in np.load(path).items()}
    return [globals()[kind](arrays[f"x_{split}"], arrays[f"y_{split}"]) for split in ("train", "test")]

def images(path):
    from torchvision import datasets, transforms
    return [datasets.ImageFolder(path / split, transforms.ToTensor()) for split in ("train", "val")]
"""


def save_arrays(changed=None):
    """4 MB, of which a sample of 2 MiB would leave out example 1."""
    x, y = np.ones((40, 25_000), np.float32), np.arange(40) % 2
    x[1, 7] = changed or 1
    np.savez("data.npz", x_train=x, y_train=y, x_test=x[2:4], y_test=y[2:4])


@pytest.mark.parametrize("kind", ["npz", "TensorDataset", "Listed", "Stored"])
def test_one_changed_number_in_a_finished_runs_data_is_noticed(kind, tmp_path):
    (tmp_path / "mine.py").write_text(DATASETS)
    data = {"path": "data.npz"} | (
        {"name": "npz"} if kind == "npz" else {"name": "mine.py:load", "kind": kind}
    )
    for _ in range(2):  # saving the same numbers again changes nothing
        save_arrays()
        run(TINY | {"data": data}, out="runs/a")
    save_arrays(changed=2)
    for rounds in (2, 3):
        with pytest.raises(DataError, match="the data is not what the run in runs/a started with"):
            run(TINY | {"data": data, "rounds": rounds}, out="runs/a")
    run(TINY | {"data": data, "seed": 1}, out="runs/b")
    rows, notes = report("runs")
    assert [row["seeds"] for row in rows.values()] == [1, 1] and "their data or code differs" in notes


def test_a_sweep_names_every_run_whose_data_has_changed():
    save_arrays()
    sweep = TINY | {"data": {"name": "npz", "path": "data.npz"}, "sweep": {"seed": [0, 1]}}
    run_sweep(sweep, out="out", procs=1)
    save_arrays(changed=2)
    with pytest.raises(DataError, match=r"seed=0 started with.*stale too: seed=1.*delete their folders"):
        run_sweep(sweep, out="out", procs=1)


def save_images(root):
    files = [
        root / f"{split}/{n % 2}/{n:02}.bmp"
        for split, count in (("train", 24), ("val", 2))
        for n in range(count)
    ]
    for shade, file in enumerate(files):
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (shade, 0, 0)).save(file)
    return files


@pytest.mark.parametrize("data", [{"name": "folder", "image_size": 4}, {"name": "mine.py:images"}])
def test_a_change_to_any_image_is_noticed_and_the_others_are_not_read_again(data, tmp_path, monkeypatch):
    monkeypatch.setattr(image_files, "_QUICK_BYTES", 1)
    monkeypatch.setattr(file_digests, "CLOCK_TICK_NS", 0)
    (tmp_path / "mine.py").write_text(DATASETS)
    files, source = save_images(tmp_path / "images"), Source.build(data | {"path": "images"})
    digests, read, original = {source.load().digest()}, [], file_digests._read
    monkeypatch.setattr(file_digests, "_read", lambda path: read.append(path) or original(path))
    for file in files:
        content, before = file.read_bytes(), file.stat()
        file.write_bytes(content[:-1] + b"\x55")
        while file.stat().st_ctime_ns == before.st_ctime_ns:
            time.sleep(0.001)
            file.touch()
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        digests.add(source.load().digest())
    assert len(digests) == 1 + len(files) and read == list(map(str, files))


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"imports": "", "lazily": "from factors.inner import factor"},
        {
            "imports": "import importlib\nmodule = importlib.import_module('fac' + 'tors')\nfactor = module.factor"
        },
        {
            "imports": "from importlib import import_module",
            "lazily": "factor = import_module(f'factors.{str()}inner').factor",
        },
        {
            "imports": "from importlib import import_module",
            "lazily": "factor = import_module('FACTORS'.lower()).factor",
        },
    ],
    ids=["at the top", "lazily", "by a computed name", "from a package of rules", "from beside it"],
)
def test_runs_from_before_and_after_an_edit_of_an_imported_module_are_not_one_methods_seeds(how, tmp_path):
    table = save_plugin(tmp_path, **how)
    run(table, out="runs/a")
    run(table | {"seed": 1}, out="runs/b")
    set_factor(tmp_path, 0.0)
    still = run(table | {"seed": 2}, out="runs/c")
    start = run(TINY | {"seed": 2, "participation": {"deadline": "1 ns"}}, out="untrained")
    assert (still.folder / "model.pt").read_bytes() == (start.folder / "model.pt").read_bytes()
    assert sorted(row["seeds"] for row in report("runs")[0].values()) == [1, 2]
    for rounds in (2, 3):
        with pytest.raises(ConfigError, match=r"runs/a is stale.*factors/inner\.py.*Delete the run's folder"):
            run(table | {"rounds": rounds}, out="runs/a")


def test_a_sweep_says_which_runs_are_stale_and_does_the_others(tmp_path):
    sweep = save_plugin(tmp_path) | {"sweep": {"seed": [0]}}
    run_sweep(sweep, out="out", procs=1)
    set_factor(tmp_path, 0.5)
    (tmp_path / "s.toml").write_text(tomli_w.dumps(sweep))
    words = ["sweep", "s.toml", "sweep.seed=[0,1]", "--out", "out", "--procs", "1"]
    result = CliRunner().invoke(app, words)
    assert result.exit_code == 1 and "1 stale, 1 finished" in result.stdout
    assert re.search(r"stale +seed=0 .*inner\.py.*Delete the run's folder to do it again", result.stdout)
    shutil.rmtree("out/seed=0")
    assert "2 finished" in command(*words)
    assert [row["seeds"] for row in report("out")[0].values()] == [2]


def test_a_run_that_is_allowed_to_go_on_with_changed_code_stands_apart_from_both_versions(tmp_path, capsys):
    table = save_plugin(tmp_path) | {"rounds": 3}
    run(table | {"rounds": 2}, out="runs/mixed")
    run(table | {"seed": 1}, out="runs/before")
    set_factor(tmp_path, 0.5)
    run(table | {"allow_changed_files": True}, out="runs/mixed")
    assert "inner.py" in capsys.readouterr().err
    run(table | {"seed": 2}, out="runs/after")
    assert len(rows := report("runs")[0]) == 3 and sum("code=mixed" in label for label in rows) == 1
    with pytest.raises(ConfigError, match="changed partway"):
        run(table, out="runs/mixed")


def test_a_run_that_failed_before_its_first_checkpoint_starts_again_with_the_mended_code(tmp_path):
    table = save_plugin(tmp_path)
    set_factor(tmp_path, "1 / 0")
    with pytest.raises(ZeroDivisionError):
        run(table, out="mended")
    set_factor(tmp_path, 1)
    assert differences(run(table, out="mended").folder, run(table, out="fresh").folder) == []


def test_a_script_may_change_its_runs_but_not_its_plugin(tmp_path):
    script = PLUGIN.format(
        imports="from gradwire_experiments import run\nFACTOR = 1\nfactor = lambda: FACTOR", lazily=""
    )
    script += f"\ntable = {TINY}\nrun(table | {{'aggregator': Scaled()}}, out='run')\n"
    for text in (script, script.replace("'rounds': 2", "'rounds': 3")):
        (tmp_path / "script.py").write_text(text)
        Job("alone", 1, sys.executable, "script.py").succeeds()
    assert read_log("run").attributes["model_round"] == 3
    (tmp_path / "script.py").write_text(text.replace("FACTOR = 1", "FACTOR = 2"))
    assert (
        "is stale. The file in aggregator.name has changed"
        in Job("alone", 1, sys.executable, "script.py").wait().err
    )


SCRIPT = """
import torch
from gradwire_experiments import run

RULES, FACTOR, SEEDS = {}, 1, [0, 1]
def register(function):
    RULES[function.__name__] = function
def set_up(factor):
    global FACTOR
    FACTOR = factor
@register
def halve(x):
    return x / 2
class Mine:
    def aggregate(self, seed, table):
        return RULES["halve"](FACTOR * seed * table * torch.ones(1))
def draw(log):
    return log.plot("red")

set_up(3)
torch.set_default_dtype(torch.float32)
table = {"rounds": 5}
print(table)
for seed in SEEDS:
    torch.manual_seed(seed)
    log = run(table | {"seed": seed, "aggregator": Mine})
draw(log)
"""


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("x / 2", "x / 3", True),
        ("set_up(3)", "set_up(4)", True),
        ("= factor", "= -factor", True),
        ("float32", "float64", True),
        ('"rounds": 5', '"rounds": 6', False),
        ("in SEEDS", "in range(3)", False),
        ("red", "blue", False),
    ],
)
def test_of_a_script_what_can_reach_its_plugin_counts(old, new, counts):
    assert old in SCRIPT
    before, after = (
        syntax.without_launching(text.encode(), "Mine") for text in (SCRIPT, SCRIPT.replace(old, new))
    )
    assert (before != after) == counts


def test_a_run_keeps_its_table_of_workers(tmp_path):
    def seconds(*options):
        return json.loads(command("timing", "run", "--json", *options))["total_seconds"]

    (file := tmp_path / "workers.csv").write_text("worker,speed\n0,0.1\n")
    table = TINY | {"compute": {"workers_file": file, "seconds_per_batch": 1}}
    run(table, out="run")
    file.write_text("worker,speed\n0,0.5\n")
    assert (seconds(), seconds("--set", f"compute.workers_file={file}")) == pytest.approx((20, 4), abs=0.5)
    with pytest.raises(ConfigError, match=r"The file in compute\.workers_file has changed"):
        run(table, out="run")
    file.unlink()
    assert seconds("--latency", "1 us") == pytest.approx(20, abs=0.5)
    assert report("run", "--bandwidth", "1 Gbit/s")[0]["dense"]["modelled_seconds"] == pytest.approx(
        20, abs=0.5
    )
