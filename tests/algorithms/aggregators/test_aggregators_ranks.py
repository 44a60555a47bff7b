"""Every rule on three real MPI processes, and PowerSGD beside PyTorch's own hook. One launch serves all."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from aggregation import RULES, history, label
from aggregation_ranks import POPULATIONS
from gradwire.testing import Rig
from places import SUPPORT


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    mpirun = shutil.which("mpirun", path=Path(sys.executable).parent) or shutil.which("mpirun")
    if not mpirun:
        pytest.skip("there is no mpirun")
    folder, script = tmp_path_factory.mktemp("ranks"), SUPPORT / "aggregation_ranks.py"
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    subprocess.run(
        [mpirun, "-n", "3", sys.executable, script, folder], check=True, timeout=600, env=environment
    )
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(3)]


@pytest.mark.parametrize("population", POPULATIONS)
@pytest.mark.parametrize("rule", RULES, ids=label)
def test_three_processes_give_the_bits_and_bytes_of_one(ranks, rule, population):
    assert [rank[label(rule), population] for rank in ranks] == [history(rule, Rig(), population)] * 3


def test_powersgd_agrees_with_pytorchs_hook(ranks):
    for rank in ranks:
        ours, theirs = zip(*rank["hook"], strict=True)
        assert np.abs(theirs).max() > 1
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
