"""The memory of four ranks on CIFAR-10, with one copy of the data and with a copy each.

python experiments/benchmarks/sharing.py CIFAR10_FOLDER
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RANKS, REPEATS = 4, 3


def rank(path: str) -> None:
    """Load the data and touch all of it. Rank 0 prints the ranks' total PSS, and the longest load."""
    import numpy as np
    import psutil
    from mpi4py import MPI

    from gradwire.data import Source

    world, source = MPI.COMM_WORLD, Source.build({"name": "cifar10", "path": path})
    world.barrier()
    start = time.perf_counter()
    data = source.load()
    seconds = time.perf_counter() - start
    for split in (data.train, data.test):
        for indices in np.array_split(np.arange(len(split)), len(split) // 100):
            split.batch(indices)
    world.barrier()
    found = world.allgather((psutil.Process().memory_full_info().pss, seconds))
    if world.rank == 0:
        print(sum(pss for pss, _ in found), max(seconds for _, seconds in found))


def main(path: str) -> None:
    command = [str(Path(sys.executable).parent / "mpirun"), "-n", str(RANKS), sys.executable, __file__]
    with tempfile.TemporaryDirectory() as usable, tempfile.TemporaryDirectory() as unusable:
        Path(unusable, f"gradwire-{os.getuid()}").touch()  # a file in the folder's place
        found: dict[str, list[list[float]]] = {usable: [], unusable: []}
        for folder in REPEATS * [unusable, usable]:
            printed = subprocess.check_output([*command, path, "rank"], env=os.environ | {"TMPDIR": folder})
            found[folder].append(list(map(float, printed.split())))
    print(f"| {RANKS} ranks | PSS, MB | Seconds to load |\n|---|--:|--:|")
    for name, folder in (("A copy each", unusable), ("One copy", usable)):
        pss, seconds = map(statistics.median, zip(*found[folder], strict=True))
        print(f"| {name} | {pss / 1e6:,.0f} | {seconds:.2f} |")


if __name__ == "__main__":
    (rank if sys.argv[2:] else main)(sys.argv[1])
