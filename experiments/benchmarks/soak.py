"""Kill runs of several processes at random moments, and check that nothing is lost.

After each SIGKILL `metrics.h5` must open in plain h5py, and the run goes on under another launcher or number
of processes. Once it finishes, its weights and its rows must be those of an unbroken run on one process.

    python experiments/benchmarks/soak.py [--kills 100] [--seed 0]
"""

import argparse
import itertools
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import h5py
import psutil

from gradwire import read_log
from gradwire.testing.folders import differences
from gradwire_experiments import run

COMMON = [
    *(
        "workers=6",
        "batch_size=4",
        "eval_every=7",
        "checkpoint_every=3",
        "device=cpu",
        "model={name=cnn, norm=batch}",
    ),
    "data={name=synthetic, examples=90, test_examples=20, shape=[2, 6, 6], augment=true, partition=dirichlet}",
]
KILLS_A_RUN = 10
LOCAL = "lr=0.005, local_steps=2"
STATEFUL = {
    "powersgd": ["algorithm={name=sgd, lr=0.005, momentum=0.9}", "aggregator={name=powersgd, feedback=ef}"],
    "scaffold": [f"algorithm={{name=scaffold, {LOCAL}}}", "cohort=3", "state_memory=100kB"],
    "fedadam": [
        f"algorithm={{name=fedadam, {LOCAL}}}",
        "cohort=3",
        "aggregator={name=topk, ratio=0.2, feedback=ef21}",
    ],
    "choco": ["algorithm={name=choco, lr=0.005, momentum=0.5}", "aggregator=float16"],
    "fedbuff": [
        f"algorithm={{name=fedbuff, {LOCAL}}}",
        "cohort=4",
        "compute.speed_spread=0.5",
        "personal=norm",
    ],
}


def start(keys: list[str], out: Path, rng: random.Random) -> psutil.Popen:
    """Under mpirun or on forked processes, two or three of them."""
    ranks, command = (
        str(rng.choice([2, 3])),
        [sys.executable, "-m", "gradwire_experiments", "run", *keys, "-q"],
    )
    mpirun = shutil.which("mpirun", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    words = (
        [mpirun, "-n", ranks, *command] if mpirun and rng.random() < 0.25 else [*command, "--procs", ranks]
    )
    return psutil.Popen([*words, "--out", str(out)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)


def kill(job: psutil.Popen, out: Path, rng: random.Random) -> bool:
    """At a random moment of its work: all its processes, or one. False if it ends first."""
    journal = out / "journal.log"

    def written() -> int:
        return journal.stat().st_mtime_ns if journal.exists() else 0

    # Counted in writes and not in seconds, so that a slow machine gets as far. The first come before round 1.
    for _ in range(rng.randint(1, 12)):
        before = written()
        while job.poll() is None and written() == before:
            time.sleep(0.001)
    time.sleep(rng.uniform(0, 0.03))
    family, ranks = [], []
    with suppress(psutil.Error):
        family = [job, *job.children(recursive=True)]
        ranks = [member for member in family[1:] if "gradwire_experiments" in member.cmdline()]
    killed = job.poll() is None
    for victim in [rng.choice(ranks)] if ranks and rng.random() < 0.3 else family:
        with suppress(psutil.Error):
            victim.kill()
    errors = job.communicate(timeout=120)[1].decode()
    if "warning" in errors or (not killed and job.returncode):
        sys.exit(f"{out.name} did not resume cleanly:\n{errors}")
    return killed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=40, help="of each run")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, kills = random.Random(options.seed), 0
    with tempfile.TemporaryDirectory() as folder:
        for number, name in enumerate(itertools.cycle(STATEFUL)):
            keys = [*COMMON, *STATEFUL[name], f"rounds={options.rounds}", f"seed={number}"]
            out, before = Path(folder, f"{name}-{number}"), kills
            while kills < min(options.kills, before + KILLS_A_RUN) and kill(start(keys, out, rng), out, rng):
                kills += 1
                if (out / "metrics.h5").exists():
                    with h5py.File(out / "metrics.h5") as file:
                        for table in file.values():
                            if len({len(column[()]) for column in table.values()}) > 1:
                                sys.exit(f"{name}: the columns of {table.name} differ in length")
                    if read_log(out).status == "finished":
                        break
            run(None, keys, out=out)
            if found := differences(run(None, keys, out=Path(folder, f"unbroken-{number}")).folder, out):
                sys.exit(f"{name} differs from its unbroken run in {', '.join(found)}")
            print(f"{name}: killed {kills - before} times, and equal to its unbroken run", flush=True)
            if kills == options.kills:
                break
    print(f"{kills} kills: every log opened, and every run equals its unbroken one")


if __name__ == "__main__":
    main()
