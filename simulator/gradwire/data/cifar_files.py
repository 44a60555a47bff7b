"""Finding and reading CIFAR's official Python or binary files, unpacked or in their archives."""

import lzma
import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np

from gradwire.config import registry
from gradwire.data.checks import as_targets
from gradwire.data.examples import Array
from gradwire.data.pickles import read_arrays
from gradwire.data.sharing import Named
from gradwire.errors import DataError

_PIXELS = 3 * 32 * 32
_LIMIT_BYTES = 2**30  # of one file in an archive; the largest official one has 155 MB


@dataclass(frozen=True)
class Release:
    """How one of the two data sets is published, and how it is normalised."""

    title: str
    classes: int
    folders: tuple[str, str]
    train: dict[str, int]  # each file's name in the Python layout, and its number of examples
    test: dict[str, int]
    label_key: str
    label_bytes: int  # that open a binary record; the last is the label
    md5: str  # of the Python archive
    mean: tuple[float, float, float]
    deviation: tuple[float, float, float]

    @property
    def archives(self) -> list[str]:
        return [f"{self.title.lower()}-{layout}.tar.gz" for layout in ("python", "binary")]

    @property
    def sizes(self) -> dict[str, int]:
        return self.train | self.test


def find_files(place: Path, release: Release) -> list[Path] | None:
    """Find the data set's files in `place`, or in a folder of its name there. Unpacked files come first."""
    try:
        inside = sorted(place.iterdir()) if place.is_dir() else []
        roots = [place, *(path for path in inside if registry.match(path.name, [release.title]))]
        layouts = [
            [root / folder / (name + suffix) for name in release.sizes]
            for root in roots
            for folder in ("", *release.folders)
            for suffix in ("", ".bin")
        ]
        archives = [[root / name] for root in roots for name in release.archives]
        for files in layouts + archives:
            if all(file.is_file() for file in files):
                return files
        for files in layouts:
            if len(missing := [file.name for file in files if not file.is_file()]) < len(files):
                raise DataError(
                    f"{files[0].parent} has only part of {release.title}: it lacks {', '.join(missing)}. "
                    "Unpack the archive again, or remove that part to have it downloaded."
                )
    except OSError as error:
        raise DataError(f"cannot look for {release.title} in {place}: {error.strerror}.") from None
    return None


def read_splits(files: list[Path], release: Release) -> Named:
    """Read the arrays x_train, y_train, x_test and y_test."""
    # Each file goes straight to its place, so the images are never in memory twice.
    images = np.empty((sum(release.sizes.values()), 32, 32, 3), np.uint8)
    starts = dict(zip(release.sizes, np.cumsum([0, *release.sizes.values()]), strict=False))
    labels: dict[str, Array] = {}
    for name, rows, found in _batches(files, release):
        labels[name] = found
        for channel, plane in enumerate(rows.reshape(-1, 3, 32, 32).swapaxes(0, 1)):
            images[starts[name] : starts[name] + len(rows), :, :, channel] = plane
    _check_sizes({name: len(found) for name, found in labels.items()}, files, release)

    arrays = {}
    for split, sizes in (("train", release.train), ("test", release.test)):
        rows = np.concatenate([starts[name] + np.arange(len(labels[name])) for name in sizes])
        whole = len(rows) == sum(sizes.values())
        arrays[f"x_{split}"] = images[rows[0] : rows[-1] + 1] if whole else images[rows]
        arrays[f"y_{split}"] = np.concatenate([labels[name] for name in sizes])
    return arrays


def _batches(files: list[Path], release: Release) -> Iterator[tuple[str, Array, Array]]:
    """Each batch file's name, its rows of pixels, and its labels."""
    where = str(files[0])
    try:
        for name, where, stream in _in_archive(files[0], release) if len(files) == 1 else _on_disk(files):
            stem = name.removesuffix(".bin")
            if name == stem:
                rows, labels = read_arrays(stream, ("data", release.label_key))
            else:
                rows, labels = _read_binary(stream, release.label_bytes)
            if rows.dtype != np.uint8 or rows.shape != (labels.size, _PIXELS):
                raise ValueError(
                    f"it has {labels.size:,} labels, and {rows.dtype} pixels of shape {rows.shape}"
                )
            if not 0 < len(rows) <= release.sizes[stem]:
                raise ValueError(f"it has {len(rows):,} examples, not {release.sizes[stem]:,}")
            yield stem, rows, as_targets(labels.reshape(-1), where, release.classes)
    except PermissionError as error:
        raise DataError(f"cannot read {error.filename}: {error.strerror}.") from None
    except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error, lzma.LZMAError) as error:
        raise DataError(
            f"{where} is cut short, damaged or not {release.title}: {error}. Fetch or unpack it again."
        ) from None


def _on_disk(files: list[Path]) -> Iterator[tuple[str, str, IO[bytes]]]:
    for file in files:
        with file.open("rb") as stream:
            yield file.name, str(file), stream


def _in_archive(archive: Path, release: Release) -> Iterator[tuple[str, str, IO[bytes]]]:
    """Read an archive's members in place. Nothing is unpacked, so their paths can do no harm."""
    if not tarfile.is_tarfile(archive):
        hint = 'For an .npz file set data.name = "npz".' if archive.suffix == ".npz" else "Fetch it again."
        raise DataError(f"{archive} is not a whole tar archive, such as {release.archives[0]}. {hint}")
    wanted = dict(release.sizes)
    with tarfile.open(archive) as tar:
        for member in tar:
            name = PurePosixPath(member.name).name
            stem = name.removesuffix(".bin")
            if stem in release.sizes and member.isfile() and (stream := tar.extractfile(member)):
                if wanted.pop(stem, None) is None:
                    raise DataError(
                        f"{archive} holds {stem} twice. Unpack it, and set data.path to one copy."
                    )
                if member.size > _LIMIT_BYTES:
                    raise DataError(
                        f"{archive}: {member.name} has {member.size:,} bytes, too many for CIFAR."
                    )
                yield name, f"{archive}: {member.name}", stream
        while tar.fileobj and tar.fileobj.read(2**20):  # gzip compares its checksum at the very end
            pass
    if wanted:
        raise DataError(f"{archive} is not all of {release.title}: it lacks {', '.join(wanted)}.")


def _read_binary(stream: IO[bytes], label_bytes: int) -> tuple[Array, Array]:
    content, record = np.frombuffer(stream.read(), np.uint8), label_bytes + _PIXELS
    if len(content) % record:
        raise ValueError(f"its {len(content):,} bytes are not whole records of {record:,}")
    records = content.reshape(-1, record)
    return records[:, label_bytes:], records[:, label_bytes - 1]


def _check_sizes(sizes: dict[str, int], files: list[Path], release: Release) -> None:
    """Refuse one short file among whole ones, as damaged. If all are short, someone made a small copy."""
    short = [name for name, size in sizes.items() if size != release.sizes[name]]
    if 0 < len(short) < len(sizes):
        raise DataError(
            f"{place_of(files)}: {short[0]} is cut short: it has {sizes[short[0]]:,} examples, not "
            f"{release.sizes[short[0]]:,}. Fetch or unpack it again."
        )


def place_of(files: list[Path]) -> Path:
    """Return the archive, or the folder of the batch files."""
    return files[0] if len(files) == 1 else files[0].parent
