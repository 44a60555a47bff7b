"""The CSV table of workers, as people and spreadsheets save it."""

import numpy as np
import pytest
from pytest import approx

from gradwire import ConfigError
from timing_rounds import clock

PLAIN = "worker,speed,uplink\n0,2,8 Mbit/s\n1,0.5,20 Mbit/s\n"
SAME = {
    "plain": PLAIN.encode(),
    "windows": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode text": PLAIN.replace(",", "\t").encode("utf-16"),
    "german": "Worker;Gerät;Speed;Upload (Mbit/s)\n0;Büro;2,0;8\n1;Café;0,5;20,0\n;;;\n".encode("cp1252"),
    "titled": b"Our phones,,\n\nClient ID,Relative speed,Upload speed [MB/s]\n1,0.5x,2.5\n0,2x,1\n# end\n",
    "pandas": b",speed,uplink_mbps\n0,2.0,8.0\n1,0.5,20.0\n",
    "full width": "speed,uplink （Mbit/s）\n２,８\n０．５,２０\n".encode(),
    "pasted": f"```csv\n{PLAIN}```\n".encode(),
}


def read(tmp_path, data, workers=2):
    (tmp_path / "workers.csv").write_bytes(data)
    population = clock({"workers_file": tmp_path / "workers.csv"}, workers=workers).population
    ids = np.arange(workers)[None]
    return [each[0].tolist() for each in (1 / population.slowness(np.ones(1), ids), *population.links(ids))]


@pytest.mark.parametrize("form", SAME)
def test_every_form_gives_the_same_workers(tmp_path, form):
    assert read(tmp_path, SAME[form]) == [[2, 0.5], [1e6, 2.5e6], [1e6, 1e6]]


def test_rows_without_ids_are_dealt_in_turn(tmp_path):
    assert read(tmp_path, b"speed\n1\n2\n4\n", workers=5)[0] == approx([1, 2, 4, 1, 2])


def test_what_the_file_leaves_out_comes_from_the_config(tmp_path):
    speeds, up, down = read(tmp_path, b"id,speed,bandwidth,uplink\n2,n/a,5 MB/s,\n1,4,,3 MB/s\n", workers=4)
    assert (speeds, up, down) == ([1, 4, 1, 1], [1e6, 3e6, 5e6, 1e6], [1e6, 1e6, 5e6, 1e6])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header names"),
        ("speed\n", "no rows"),
        ("speed\n1\n0\n", "line 3, speed: must be more than zero"),
        ("speed\n1\n#DIV/0!\n", "line 3, speed: expected a factor"),
        ("speed\n0,5\n", "line 2 has more cells"),
        ("bandwidth\n100\n", "line 2, bandwidth: '100' has no unit"),
        ("speed;uplink (kbit/s)\n1;1,200\n", "the comma in '1,200' is ambiguous"),
        ("speed;uplink (kbit/s)\n1;1.200\n", "the point in '1.200' may mark thousands"),
        ("speed (ms)\n3\n", 'has no unit "ms"'),
        ("speed,bandwith\n1,1 MB/s\n", 'Did you mean "bandwidth"'),
        ("speed,link to the server (Mbit/s)\n1,5\n", "is unknown. Choose from"),
        ("worker,speed\n0,1\n0,2\n", "worker 0 has more than one row"),
        ("worker,speed\n1,1\n2,2\n", "numbered from 0 to 1"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(ConfigError, match=rf"compute\.workers_file: .*workers\.csv: .*{message}"):
        read(tmp_path, text.encode())
