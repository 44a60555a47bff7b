"""A data set in one numpy `.npz` file."""

import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError

import numpy as np

from gradwire.data.checks import as_targets, count_classes, finite_floats
from gradwire.data.examples import Array, Data
from gradwire.data.resident import Arrays, Images, channel_statistics
from gradwire.data.sharing import Named, shared
from gradwire.data.source import Source
from gradwire.errors import DataError
from gradwire.options import Count

_REQUIRED = ("x_train", "y_train", "x_test", "y_test")
_CLIENTS = ("client_train", "client_test")


@dataclass(frozen=True)
class Npz(Source):
    """Your own arrays: x_train, y_train, x_test, y_test and, optionally, client_train and client_test."""

    classes: Count | None = None  # by default, the largest label and one

    def files(self) -> list[Path]:
        place = self.location()
        if place.is_file():
            return [place]
        if not place.is_dir():
            raise DataError(f"there is no file {place}. Set data.path to an .npz file.")
        for pattern in ("*.npz", "*/*.npz"):
            found = sorted(file for file in place.glob(pattern) if not file.name.startswith("."))
            if len(found) == 1:
                return found
            if found:
                names = ", ".join(str(file.relative_to(place)) for file in found[:10])
                raise DataError(f"{place} holds several .npz files: {names}. Set data.path to one of them.")
        raise DataError(f"there is no .npz file in {place}. Set data.path to one.")

    def read(self) -> Data:
        (file,) = self.files()
        arrays = shared(self._read_key(), lambda: self._checked_arrays(file))
        x_train, y_train, x_test, y_test = (arrays[key] for key in _REQUIRED)
        classes = count_classes(y_train, y_test, str(file), self.classes, "set data.classes")
        clients = arrays.get("client_train"), arrays.get("client_test")
        if x_train.dtype != np.uint8:
            return Data(
                Arrays(x_train, y_train), Arrays(x_test, y_test), classes, x_train.shape[1:], None, *clients
            )
        statistics = arrays["statistics"].tolist()
        train, test = Images(x_train, y_train, *statistics), Images(x_test, y_test, *statistics)
        return Data(train, test, classes, (x_train.shape[3], *x_train.shape[1:3]), None, *clients)

    def _checked_arrays(self, file: Path) -> Named:
        arrays = _read_arrays(file)
        _check_sizes(arrays, file)
        x_train, x_test = (_inputs(arrays.pop(key), f"{file}: {key}") for key in ("x_train", "x_test"))
        for key in ("y_train", "y_test"):
            arrays[key] = as_targets(arrays[key], f"{file}: {key}", self.classes)
        clients = zip(_CLIENTS, _clients(arrays, file), strict=True)
        arrays |= {key: ids for key, ids in clients if ids is not None}
        if (x_train.dtype, x_train.shape[1:]) != (x_test.dtype, x_test.shape[1:]):
            raise DataError(
                f"{file}: an example in x_train is {x_train.dtype} of shape {x_train.shape[1:]}, and in "
                f"x_test {x_test.dtype} of shape {x_test.shape[1:]}. They must be alike."
            )
        if x_train.dtype == np.uint8:
            arrays["statistics"] = np.array(channel_statistics(x_train))
        return arrays | {"x_train": x_train, "x_test": x_test}


def _read_arrays(file: Path) -> Named:
    where = str(file)
    try:
        with zipfile.ZipFile(file) as archive:
            members = {name.removesuffix(".npy"): name for name in archive.namelist()}
            if missing := [key for key in _REQUIRED if key not in members]:
                raise DataError(
                    f"{file} has no {' or '.join(missing)}. It needs {', '.join(_REQUIRED)}, "
                    f"and holds {', '.join(list(members)[:10]) or 'nothing'}."
                )
            arrays = {}
            for key in (*_REQUIRED, *_CLIENTS):
                if key in members:
                    where = f"{file}: {key}"
                    with archive.open(members[key]) as stream:
                        arrays[key] = np.lib.format.read_array(stream, allow_pickle=False)
                        stream.read(1)  # the checksum is compared at the end of the stream
            return arrays
    except MemoryError as error:
        raise DataError(f"{where} does not fit in memory: {error}.") from None
    except (OSError, EOFError, ValueError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise DataError(
                f"{where} holds Python objects, which are not loaded because they can run code. "
                "Save it as an array of numbers, with every example of one shape."
            ) from None
        raise DataError(
            f"{where} cannot be read ({error}). It is cut short, damaged or not an .npz file: "
            "write it again with numpy.savez."
        ) from None


def _check_sizes(arrays: Named, file: Path) -> None:
    for key, array in arrays.items():
        if not (array.ndim and array.size):
            raise DataError(f"{file}: {key} has shape {array.shape}, so it holds no examples.")
    for key, array in arrays.items():
        inputs = "x_" + key.partition("_")[2]
        if len(array) != len(arrays[inputs]):
            raise DataError(
                f"{file}: {inputs} has {len(arrays[inputs]):,} examples, but {key} has {len(array):,}."
            )


def _inputs(values: Array, where: str) -> Array:
    """Floats as float32, and uint8 images as NHWC."""
    if values.dtype.kind == "f":
        return finite_floats(values, where)
    if values.dtype != np.uint8 or values.ndim not in (3, 4):
        raise DataError(
            f"{where} is {values.dtype} of shape {values.shape}. Save images as uint8 of shape (examples, "
            "height, width) or (examples, height, width, channels), and anything else as floats."
        )
    if values.ndim == 3:
        return np.ascontiguousarray(values[..., None])
    for usual in ((1, 3), (2, 4)):
        axes = [axis for axis in (1, 3) if values.shape[axis] in usual]
        if len(axes) == 1:
            return np.ascontiguousarray(np.moveaxis(values, axes[0], 3))
        if axes:
            break
    raise DataError(
        f"{where} has shape {values.shape}, which does not show whether channels come first or last. "
        "Save it as normalised floats of shape (examples, channels, height, width)."
    )


def _clients(arrays: Named, file: Path) -> tuple[Array | None, Array | None]:
    """Both splits' clients, numbered from 0: first those that train, then those that are only tested."""
    train, test = (_ids(arrays[key], f"{file}: {key}") if key in arrays else None for key in _CLIENTS)
    if train is None:
        if test is not None:
            raise DataError(f"{file} has client_test, but no client_train to say who those clients are.")
        return None, None
    known, numbers = np.unique(train, return_inverse=True)
    if test is None:
        return numbers.astype(np.int64), None
    if (train.dtype.kind == "U") != (test.dtype.kind == "U"):
        raise DataError(f"{file}: client_train and client_test must both hold numbers, or both names.")
    number = {client: place for place, client in enumerate(known.tolist())}
    tested, places = np.unique(test, return_inverse=True)
    renumbered = [number.setdefault(client, len(number)) for client in tested.tolist()]
    return numbers.astype(np.int64), np.array(renumbered, np.int64)[places]


def _ids(ids: Array, where: str) -> Array:
    if ids.size != len(ids) or ids.dtype.kind not in "iufSU":
        raise DataError(
            f"{where} must hold one number or name an example, not {ids.dtype} of shape {ids.shape}."
        )
    if ids.dtype.kind == "f" and not np.isfinite(ids).all():
        raise DataError(f"{where} has no client for example {np.argmin(np.isfinite(ids))}: it is not finite.")
    flat = ids.reshape(-1)
    return np.char.decode(flat, "utf-8", "surrogateescape") if flat.dtype.kind == "S" else flat
