"""Digests of many files. Each file is read once, and again only when its size, times or inode have changed."""

import io
import json
import os
import time
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import platformdirs
import xxhash
from numpy.typing import NDArray

from gradwire.errors import DataError

CLOCK_TICK_NS = 2 * 10**9  # the coarsest file times in use


def file_digests(root: Path, paths: Sequence[str], instead: Mapping[str, int]) -> NDArray[np.uint64]:
    """A digest of each file's bytes, unless `instead` has one for its path. They are cached under `root`'s name."""
    index = _cache() / f"{xxhash.xxh3_64_hexdigest(os.fsencode(root))}.npz"
    cached: dict[int, int] = {}
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(index) as stored:
        cached = dict(zip(stored["stamps"].tolist(), stored["digests"].tolist(), strict=True))
    known, digests = len(cached), np.empty(len(paths), np.uint64)
    for place, path in enumerate(paths):
        try:
            stat = os.stat(path)
            stamp = xxhash.xxh3_64_intdigest(
                ascii((path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode()
            )
            digest = cached.get(stamp) or _read(path)
        except OSError as error:
            raise DataError(f"cannot read {path}: {error.strerror}.") from None
        # A file that was written a moment ago could change again and keep its times.
        if abs(time.time_ns() - max(stat.st_mtime_ns, stat.st_ctime_ns)) > CLOCK_TICK_NS:
            cached[stamp] = digest
        digests[place] = instead.get(path, digest)
    if len(cached) > known:
        _store(index, cached)
    return digests


def note_unreadable(path: Path) -> None:
    """Remember the digest of a file that cannot be decoded. No run has trained on it, so it may be replaced."""
    with suppress(OSError):
        _cache().mkdir(parents=True, exist_ok=True)
        line = json.dumps([str(path), _read(str(path))])
        with (_cache() / "unreadable.jsonl").open("a", encoding="ascii") as file:
            file.write(f"{line}\n")


def before_replacements(roots: Sequence[Path]) -> Iterator[dict[str, int]]:
    """Return the digests that unreadable files under these roots had: the latest's, the latest two, and so on."""
    notes: list[tuple[str, int]] = []
    with suppress(OSError, ValueError):
        notes += map(json.loads, (_cache() / "unreadable.jsonl").read_bytes().splitlines())
    former: dict[str, int] = {}
    for path, digest in reversed(notes):
        if former.get(path) != digest and any(map(Path(path).is_relative_to, roots)):
            yield (former := former | {path: digest})


def _read(path: str) -> int:
    digest = xxhash.xxh3_64()
    with open(path, "rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.intdigest()


def _store(index: Path, cached: Mapping[int, int]) -> None:
    """Save the cache, which processes may do at the same time. If that fails, the files are read again."""
    stream, partial = io.BytesIO(), index.with_suffix(f".{os.getpid()}")
    np.savez(stream, stamps=np.fromiter(cached, np.uint64), digests=np.fromiter(cached.values(), np.uint64))
    with suppress(OSError):
        try:
            index.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(stream.getvalue())
            partial.replace(index)
        finally:
            partial.unlink(missing_ok=True)


def _cache() -> Path:
    return platformdirs.user_cache_path("gradwire") / "digests"
