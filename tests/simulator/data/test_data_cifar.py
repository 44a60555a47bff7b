"""CIFAR's layouts and archives, damage to them, and the download. Only local servers are contacted."""

import gzip
import hashlib
import io
import os
import pickle
import socket
import struct
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch

from gradwire import DataError
from gradwire.data import Source

pytestmark = pytest.mark.filterwarnings("ignore:.*examples, not CIFAR")

NAMES = [f"data_batch_{number}" for number in range(1, 6)] + ["test_batch"]
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 4, 3072), np.uint8)  # file, example, pixel
LABELS = np.arange(24).reshape(6, 4) * 7 % 10


def python2_pickle(pixels, labels, key=b"labels"):
    """Opcode by opcode, as Python 2 and numpy 1 wrote the official files."""

    def text(value):
        return b"T" + struct.pack("<i", len(value)) + value

    def number(value):
        return b"J" + struct.pack("<i", value)

    dtype = b"cnumpy\ndtype\n" + text(b"u1") + b"K\x00K\x01\x87R"
    dtype += b"(K\x03" + text(b"|") + b"NNN" + 2 * number(-1) + b"K\x00tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85" + text(b"b") + b"\x87R"
    array += b"(K\x01" + b"".join(map(number, pixels.shape)) + b"\x86" + dtype
    array += b"\x89" + text(pixels.tobytes()) + b"tb"
    listed = b"](" + b"".join(map(number, labels)) + b"e"
    return b"\x80\x02}(" + text(b"data") + array + text(key) + listed + b"u."


def records(pixels, *labels):
    return np.column_stack([*labels, pixels]).astype(np.uint8).tobytes()


def cifar10_files(layout="python"):
    folder, suffix, write = ("py", "", python2_pickle) if layout == "python" else ("bin", ".bin", records)
    return {
        f"cifar-10-batches-{folder}/{name}{suffix}": write(PIXELS[n], LABELS[n])
        for n, name in enumerate(NAMES)
    }


def unpacked(files, parent):
    for name, content in files.items():
        (parent / name).parent.mkdir(parents=True, exist_ok=True)
        (parent / name).write_bytes(content)
    return (parent / next(iter(files))).parent


def archived(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return gzip.compress(buffer.getvalue(), mtime=0)  # its checksum is in tests' ids, so it holds no time


@pytest.fixture
def load(monkeypatch):
    """Loads with `url` on a local port that is held and never answers, unless a test gives a server."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        table = {"name": "cifar10", "url": f"http://127.0.0.1:{closed.getsockname()[1]}/cifar.tar.gz"}
        yield lambda path, **keys: Source.build({**table, "path": path, **keys}).load()


def assert_is_the_small_cifar10(data):
    mean, deviation = np.array([[0.4914, 0.4822, 0.4465], [0.247, 0.243, 0.261]])[:, :, None, None]
    expected = (PIXELS.reshape(24, 3, 32, 32) / 255 - mean) / deviation
    inputs, labels = zip(data.train.batch(np.arange(20)), data.test.batch(np.arange(4)), strict=True)
    assert (len(data.train), len(data.test), data.classes, data.input_shape) == (20, 4, 10, (3, 32, 32))
    np.testing.assert_allclose(torch.cat(inputs), expected, atol=1e-6)
    assert torch.cat(labels).tolist() == LABELS.ravel().tolist()


def test_the_test_files_are_pickles_that_numpy_reads():
    table = pickle.loads(python2_pickle(PIXELS[0], LABELS[0]), encoding="latin1")
    assert (table["data"] == PIXELS[0]).all() and table["labels"] == LABELS[0].tolist()


@pytest.mark.parametrize("layout", ["python", "binary"])
def test_a_path_may_name_the_folder_its_parent_a_batch_or_the_archive(load, tmp_path, layout):
    files = cifar10_files(layout)
    folder = unpacked(files, tmp_path / "my data")
    unpacked(files, tmp_path / "sets/CIFAR-10")
    archive = tmp_path / f"packed/cifar-10-{layout}.tar.gz"
    unpacked({archive.name: archived(dict(reversed(files.items())))}, archive.parent)
    for path in (folder, folder.parent, next(folder.iterdir()), tmp_path / "sets", archive, archive.parent):
        assert_is_the_small_cifar10(load(path))


def test_the_path_may_start_with_a_tilde_or_come_from_the_environment(load, tmp_path, monkeypatch):
    unpacked(cifar10_files(), tmp_path / "data")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert_is_the_small_cifar10(load("~/data"))
    monkeypatch.setenv("GRADWIRE_DATA", "~/data")
    assert_is_the_small_cifar10(load(None, name="CIFAR-10"))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("as_labels", [np.ndarray.tolist, list, np.array])
def test_batches_that_python_3_pickled_again_are_read(load, tmp_path, protocol, as_labels):
    tables = [{"data": PIXELS[n], "labels": as_labels(LABELS[n])} for n in range(6)]
    unpacked({name: pickle.dumps(tables[n], protocol) for n, name in enumerate(NAMES)}, tmp_path)
    assert_is_the_small_cifar10(load(tmp_path))


@pytest.mark.parametrize("layout", ["python", "binary"])
def test_cifar100_takes_the_fine_labels(load, tmp_path, layout):
    fine = np.array([99, 0, 42, 57])
    content = (
        python2_pickle(PIXELS[0], fine, b"fine_labels")
        if layout == "python"
        else records(PIXELS[0], fine // 5, fine)
    )
    suffix = ".bin" * (layout == "binary")
    files = {f"cifar-100-{layout}/{name}{suffix}": content for name in ("train", "test")}
    folder = unpacked(files, tmp_path)
    (tmp_path / "all.tgz").write_bytes(archived(files))
    for path in (tmp_path, tmp_path / "all.tgz"):
        data = load(path, name="cifar100")
        assert (data.classes, data.train.labels.tolist()) == (100, fine.tolist())
        red = data.test.batch(np.array([1]))[0][0, 0]
        np.testing.assert_allclose(red.flatten(), (PIXELS[0, 1, :1024] / 255 - 0.5071) / 0.2673, atol=1e-6)
    with pytest.raises(DataError, match="CIFAR-100's folder"):
        load(folder)
    with pytest.raises(DataError, match="not all of CIFAR-10"):
        load(tmp_path / "all.tgz")


def test_a_small_copy_is_not_passed_off_as_cifar(load, tmp_path):
    with pytest.warns(UserWarning, match="24 examples, not CIFAR-10's 60,000"):
        load(unpacked(cifar10_files(), tmp_path))


@pytest.mark.parametrize(
    ("layout", "content", "message"),
    [
        ("python", python2_pickle(PIXELS[0], LABELS[0])[:5000], "data_batch_3 is cut short"),
        ("python", b"", "data_batch_3 is cut short"),
        ("python", python2_pickle(PIXELS[0], [1, 2, 3]), "3 labels"),
        ("python", python2_pickle(PIXELS[0], [1, -1, 3, 4]), "label -1 in example 1"),
        ("python", pickle.dumps({"data": PIXELS[0]}), 'no entry "labels"'),
        ("python", pickle.dumps({"data": PIXELS[0].astype(object), "labels": [0] * 4}), "integers"),
        ("binary", records(PIXELS[0], LABELS[0])[:-1], "not whole records"),
        ("binary", records(PIXELS[0], [0, 1, 10, 3]), "data_batch_3.bin has the label 10 in example 2"),
        ("binary", None, "lacks data_batch_3.bin"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_batch_is_named(load, tmp_path, layout, content, message):
    (file,) = unpacked(cifar10_files(layout), tmp_path).glob("data_batch_3*")
    file.unlink() if content is None else file.write_bytes(content)
    with pytest.raises(DataError, match=message):
        load(tmp_path)


def test_a_file_cut_between_two_records_is_named(load, tmp_path):
    folder = unpacked(cifar10_files("binary"), tmp_path)
    os.truncate(folder / "data_batch_1.bin", 3073 * 10_000)
    with pytest.raises(DataError, match=r"data_batch_2 is cut short: it has 4 examples, not 10,000"):
        load(folder)


def test_a_damaged_archive_is_named(load, tmp_path):
    whole = archived(cifar10_files("binary"))
    flipped = whole[:30_000] + bytes([whole[30_000] ^ 1]) + whole[30_001:]
    for content in (whole[:40_000], whole[:-4], whole[:20], flipped, b"<html>Not found</html>"):
        (tmp_path / "cifar-10-binary.tar.gz").write_bytes(content)
        with pytest.raises(DataError, match=r"cifar-10-binary\.tar\.gz.*Fetch"):
            load(tmp_path)


def test_a_pickle_cannot_run_code(load, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = unpacked(cifar10_files(), tmp_path)
    (folder / "test_batch").write_bytes(pickle.dumps({"data": MakesAFolder(), "labels": []}))
    with pytest.raises(DataError, match=r"test_batch.*mkdir, and data files may not run code"):
        load(folder)
    assert not (tmp_path / "ran").exists()


def test_an_archive_writes_nothing_anywhere(load, tmp_path):
    files = {"../escaped": b"x", str(tmp_path / "absolute"): b"x"}
    files |= {f"../{name}": content for name, content in cifar10_files().items()}
    folder = unpacked({"cifar-10-python.tar.gz": archived(files)}, tmp_path / "data")
    assert_is_the_small_cifar10(load(folder))
    assert sorted(tmp_path.rglob("*")) == [folder, folder / "cifar-10-python.tar.gz"]


ARCHIVE = archived(cifar10_files())
MD5 = hashlib.md5(ARCHIVE).hexdigest()


@pytest.fixture
def server():
    """Serves the archive at /whole, and half of it at /half. Gives its address and the paths asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            if self.path not in ("/whole", "/half"):
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("Content-Length", str(len(ARCHIVE)))
            self.end_headers()
            self.wfile.write(ARCHIVE if self.path == "/whole" else ARCHIVE[: len(ARCHIVE) // 2])

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}", asked
        http.shutdown()


def test_ranks_that_start_together_download_once(load, server, tmp_path, capsys):
    address, asked = server
    start = threading.Barrier(4)

    def rank(_):
        start.wait()
        return load(tmp_path / "new", url=f"{address}/whole", md5=MD5)

    with ThreadPoolExecutor(4) as pool:
        for data in pool.map(rank, range(4)):
            assert_is_the_small_cifar10(data)
    assert asked == ["/whole"]
    assert (tmp_path / "new/cifar-10-python.tar.gz").read_bytes() == ARCHIVE
    printed = capsys.readouterr()
    assert not printed.out and "Downloading" in printed.err and " kB" in printed.err


@pytest.mark.parametrize(
    ("path", "md5", "message"),
    [
        ("whole", None, f"checksum {MD5}, not c58f"),
        ("half", MD5, "connection ended"),
        ("gone", MD5, "Not Found"),
    ],
)
def test_a_failed_download_leaves_nothing_in_the_way_of_the_next(load, server, tmp_path, path, md5, message):
    with pytest.raises(DataError, match=message):
        load(tmp_path, url=f"{server[0]}/{path}", md5=md5)
    assert not [file for file in tmp_path.iterdir() if file.suffix != ".lock"]
    assert_is_the_small_cifar10(load(tmp_path, url=f"{server[0]}/whole", md5=MD5))


def test_offline_the_message_says_which_file_to_put_where(load, tmp_path):
    with pytest.raises(DataError, match=r"cannot download http://127\.0\.0\.1") as caught:
        load(tmp_path)
    assert f"put it at {tmp_path / 'cifar-10-python.tar.gz'}" in str(caught.value)
    (tmp_path / "cifar-10-python.tar.gz").write_bytes(ARCHIVE)
    assert_is_the_small_cifar10(load(tmp_path))


def test_a_missing_archive_is_not_taken_for_a_folder_to_download_into(load, tmp_path):
    with pytest.raises(DataError, match="there is no file"):
        load(tmp_path / "cifar.tar.gz")


@pytest.mark.skipif(not os.environ.get("GRADWIRE_TEST_CIFAR10"), reason="GRADWIRE_TEST_CIFAR10 is not set")
def test_the_real_cifar10_has_its_published_sizes_and_channel_statistics(load):
    data = load(Path(os.environ["GRADWIRE_TEST_CIFAR10"]))
    assert np.bincount(data.train.labels).tolist() == [5000] * 10
    assert np.bincount(data.test.labels).tolist() == [1000] * 10
    inputs, _ = data.train.batch(np.arange(0, 50_000, 10))
    np.testing.assert_allclose(inputs.mean((0, 2, 3)), 0, atol=0.03)
    np.testing.assert_allclose(inputs.std((0, 2, 3)), 1, atol=0.03)
