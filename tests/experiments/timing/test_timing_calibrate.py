"""`gradwire calibrate`: the fit on known links, and the command under a real launcher."""

import json
import tomllib

import pytest
from pytest import approx
from typer.testing import CliRunner

from gradwire import ConfigError, GradwireError
from gradwire.timing.network import Network
from gradwire_experiments.cli import app
from gradwire_experiments.commands.calibrate import _check
from gradwire_experiments.timing.calibration import HEADER, Fit
from launching import GRADWIRE, Job

SIZES = [4**n * 1000 for n in range(8)]


def test_the_fit_finds_the_links_behind_exact_times():
    fit = Fit.of(4, SIZES, [6 * 40e-6 + 1.5 * size / 12.5e6 for size in SIZES])
    assert fit.network == {"topology": "ring", "bandwidth": "100 Mbit/s", "latency": "40 us"}
    assert fit.summary["largest_error"] == approx(0, abs=1e-9)


def test_the_latency_is_never_negative_and_the_misfit_shows():
    fit = Fit.of(2, SIZES, [size / 1e6 - 0.0005 for size in SIZES])  # as after a shaper's first burst
    assert fit.latency == 0
    assert fit.summary["largest_error"] > 0.3


def test_a_latency_that_hides_behind_the_transfer_does_not_inflate_the_bandwidth():
    fit = Fit.of(2, SIZES, [max(0.001, size / 125e6) for size in SIZES])
    assert (fit.bandwidth, fit.latency) == approx((125e6, 0.0005), rel=0.03)


def test_times_that_do_not_grow_give_no_bandwidth():
    with pytest.raises(GradwireError, match="higher --largest") as caught:
        Fit.of(2, SIZES, [0.001] * len(SIZES))
    assert caught.value.everywhere


def test_it_writes_a_table_that_a_config_takes(tmp_path):
    job = Job("mpich", 2, GRADWIRE, "calibrate", "--json", "--out", tmp_path / "links.toml").succeeds()
    result, text = json.loads(job.out), (tmp_path / "links.toml").read_text()
    assert tomllib.loads(text) == {"network": result["network"]}
    network = Network.build(result["network"])
    fitted = [2 * network.latency + size / network.bandwidth for size in result["bytes"]]
    errors = [abs(fit / real - 1) for fit, real in zip(fitted, result["measured_seconds"], strict=True)]
    assert result["largest_error"] == approx(max(errors))
    assert f"{max(errors):.0%} at most" in text

    _check(tmp_path / "links.toml", HEADER)
    (tmp_path / "links.toml").write_text(text + '[model]\nname = "cnn"\n')
    with pytest.raises(ConfigError, match="something other than a calibration"):
        _check(tmp_path / "links.toml", HEADER)


def test_one_rank_speaks_of_a_bad_option():
    job = Job("mpich", 2, GRADWIRE, "calibrate", "--largest", "40").wait()
    assert job.code == 2 and job.err.count("--largest: '40' has no unit") == 1


def test_alone_it_says_how_to_start_it():
    with pytest.raises(ConfigError, match="mpirun -n 2 gradwire calibrate"):
        CliRunner().invoke(app, ["calibrate"], catch_exceptions=False)
