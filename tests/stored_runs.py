"""`python tests/stored_runs.py` stores runs in today's format, as tests/stored/format-N. Earlier ones stay."""

import json
import os
import shutil
import signal
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from gradwire import Simulation
from gradwire.storage.files import FORMAT_VERSION
from gradwire_experiments import cli, run

STORED = Path(__file__).parent / "stored"
STOPPED_AFTER, ROUNDS = 3, 6
COMMON = ["workers=4", "batch_size=4", f"rounds={ROUNDS}", "eval_every=2", "device=cpu"]
RUNS = {
    "powersgd": [
        "algorithm={name=sgd, lr=0.3, momentum=0.9, schedule=cosine}",
        "aggregator={name=powersgd, rank=1, feedback=ef}",
    ],
    "scaffold": ["algorithm={name=scaffold, lr=0.1, local_steps=2, server_momentum=0.5}", "cohort=3"],
}


def files_in(folder):
    """The keys that name the model's and the data's files."""
    return [f"model.name={folder / 'network.py'}:tiny", "data.name=npz", f"data.path={folder / 'data.npz'}"]


def stopping_step(sim, step=Simulation.step):
    rows = step(sim)
    if sim.round == STOPPED_AFTER:
        os.kill(os.getpid(), signal.SIGUSR1)
    return rows


def store(target):
    with tempfile.TemporaryDirectory() as scratch:  # so that no log names the checkout
        os.chdir(scratch)
        for name in ("network.py", "data.npz"):
            shutil.copy(STORED / name, name)
        for name, keys in RUNS.items():
            keys = [*COMMON, *keys, *files_in(Path(scratch))]
            arguments = ["gradwire", "run", *keys, "--procs", "2", "--out", name]
            with (
                patch.object(Simulation, "step", stopping_step),
                patch("sys.argv", arguments),
                suppress(SystemExit),
            ):
                cli.main()
            shutil.copytree(name, target / name, ignore=shutil.ignore_patterns(".*", "logs"))
            unbroken = run(None, keys, out=f"{name}-unbroken")
            shutil.copy(unbroken.folder / "model.pt", target / f"{name}.pt")
            losses = unbroken.tables["train"]["cross_entropy_loss"].tolist()
            (target / f"{name}.json").write_text(json.dumps({"losses": losses}) + "\n")


if __name__ == "__main__":
    (folder := STORED.resolve() / f"format-{FORMAT_VERSION}").mkdir()
    store(folder)
