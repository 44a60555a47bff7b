"""The processes from the tests' warm servers differ from each other as fresh ones do, and are found."""

import sys

from launching import Job


def test_two_ranks_hash_strings_differently_and_draw_other_random_numbers(tmp_path):
    script = "import sys, numpy, torch\n"
    script += "sys.stdout.write(f\"{hash('a')} {numpy.random.rand()} {torch.rand(1).item()}\\n\")"
    (tmp_path / "draw.py").write_text(script)
    first, second = Job("mpich", 2, sys.executable, "draw.py", cwd=tmp_path).succeeds().out.splitlines()
    assert not set(first.split()) & set(second.split())


def test_a_process_that_is_left_behind_is_found(tmp_path):
    (tmp_path / "leave.py").write_text(
        "import os, time\nif not os.fork(): os.closerange(0, 3); time.sleep(60)"
    )
    job = Job("alone", 1, sys.executable, "leave.py", cwd=tmp_path).succeeds()
    assert len(job.processes()) == 1
    job.kill()
    assert job.leaves_nothing()
