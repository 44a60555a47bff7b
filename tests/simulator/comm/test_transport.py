"""A collective's error is lost contact only if a connection has gone."""

import os
import time

import pytest
import torch

from gradwire.errors import LostContact, TransportError
from gradwire_experiments.processes import forking


def test_only_a_rank_that_has_gone_is_reported_as_lost(tmp_path):
    def work(transport, _):
        with pytest.raises(RuntimeError) as raised:  # gloo has no int16
            transport.all_reduce(torch.ones(2, dtype=torch.int16))
        total = transport.all_reduce(torch.ones(2))
        if transport.rank:
            time.sleep(0.1)
            os._exit(0)
        with pytest.raises(LostContact, match="lost contact with another rank") as lost:
            transport.all_reduce(torch.ones(2))
        (tmp_path / "seen").write_text(f"{raised.typename} {total.tolist()} {lost.typename}")
        os._exit(0)

    with pytest.raises(TransportError, match="the run has failed"):
        forking.fork_ranks(2, 60, work)
    assert (tmp_path / "seen").read_text() == "RuntimeError [2.0, 2.0] LostContact"
