"""What holds on the CPU holds on a GPU. Ranks share it, if there is only one."""

import json
import sys

import pytest
import tomli_w
import torch

import evolution_cases
import synchronised
from cuda_ranks import CASES
from gradwire import read_log
from gradwire.testing.folders import differences
from gradwire_experiments import run
from launching import GRADWIRE, Job
from pipeline_cases import RESNET, VIT, check_against_unsplit
from places import SUPPORT

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def test_one_process_gives_the_bits_of_two_and_of_a_resumed_run(tmp_path):
    job = Job("torchrun", 2, sys.executable, SUPPORT / "cuda_ranks.py", tmp_path / "ranks", 3, fresh=True)
    for case, config in CASES.items():
        assert run(config, out=tmp_path / case).environment["device"] == "cuda"
    job.succeeds()
    for case, config in CASES.items():
        run(config, out=tmp_path / "ranks" / case)
    found = {case: differences(tmp_path / case, tmp_path / "ranks" / case) for case in CASES}
    assert {case: names for case, names in found.items() if names} == {}
    synchronised.assert_matches(json.loads((tmp_path / "ranks/sync_batchnorm.json").read_text()), 2)


@pytest.mark.parametrize("aggregator", ["mean", "topk", "sign", "float16", "median", "krum"])
def test_it_gives_the_cpus_weights_to_rounding(tmp_path, aggregator):
    keys = ["workers=5", "rounds=2", "model.name=resnet20", "algorithm.lr=0.01", f"aggregator={aggregator}"]
    logs = [run("digits", [*keys, f"device={name}"], out=tmp_path / name) for name in ("cuda", "cpu")]
    ours, theirs = (log.tables["train"] for log in logs)
    assert ours["cross_entropy_loss"] == pytest.approx(theirs["cross_entropy_loss"], rel=1e-3)
    assert list(ours["bytes_up"]) == list(theirs["bytes_up"])
    torch.testing.assert_close(*(torch.load(log.folder / "model.pt") for log in logs), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("case", evolution_cases.CASES)
def test_generations_repeat_bit_for_bit(tmp_path, case):
    for name in "ab":
        run(evolution_cases.CASES[case] | {"device": "cuda"}, out=tmp_path / name)
    assert differences(tmp_path / "a", tmp_path / "b") == []


@pytest.mark.parametrize("config", [VIT, RESNET], ids=["vit", "resnet"])
def test_a_pipeline_gets_the_unsplit_weights(tmp_path, config):
    keys = config | {"device": "cuda", "pipeline": {"stages": 2, "microbatches": 4}}
    (tmp_path / "run.toml").write_text(tomli_w.dumps(keys))
    Job(
        "torchrun", 2, GRADWIRE, "run", tmp_path / "run.toml", "--out", tmp_path / "run", fresh=True
    ).succeeds()
    check_against_unsplit(read_log(tmp_path / "run"))
