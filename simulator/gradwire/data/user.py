"""The user's own torch Datasets, as the engine's data."""

import os
from collections.abc import Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.data import IterableDataset, Subset

from gradwire.data.augmentation import crop_and_flip
from gradwire.data.checks import as_targets, count_classes
from gradwire.data.examples import Array, Batch, Data, Examples, spread
from gradwire.data.file_digests import file_digests
from gradwire.errors import DataError
from gradwire.randomness import global_states, keyed_globals, rekey_globals


def from_datasets(returned: Any, name: str) -> Data:
    """The data of the pair of Datasets that the function `name` has returned."""
    if not (isinstance(returned, tuple | list) and len(returned) == 2):
        raise DataError(f"{name} must return two Datasets, (train, test), not {_describe(returned)}.")
    train = DatasetExamples(returned[0], f"{name}: the training set")
    test = DatasetExamples(returned[1], f"{name}: the test set")
    if train.shape != test.shape:
        raise DataError(f"{name}: training inputs have shape {train.shape}, but test inputs {test.shape}.")
    how = "give the training Dataset an attribute classes"
    classes = count_classes(train.labels, test.labels, name, train.classes, how)
    as_targets(test.labels, test.where, classes)
    train.classes = test.classes = classes
    return Data(train, test, classes, train.shape)


class DatasetExamples(Examples):
    """A map-style Dataset of `(input, target)` pairs, read an example at a time."""

    def __init__(self, dataset: Any, where: str) -> None:
        indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
        if not indexed or isinstance(dataset, IterableDataset):
            raise DataError(f"{where} must be a Dataset with a length and indices, not {_describe(dataset)}.")
        if not len(dataset):
            raise DataError(f"{where} is empty.")
        self.dataset, self.where, self.device = dataset, where, torch.device("cpu")
        self._inputs_digest: bytes | None = None  # if reading the labels has read every input
        with keyed_globals("data"):
            before = global_states()
            self.shape = tuple(self._input(self._pair(0)[0], 0).shape)
            labels = self._labels()
            self.draws = global_states() != before
        self.classes = _stated_classes(dataset) if labels.dtype.kind != "f" else None
        super().__init__(as_targets(labels, where, self.classes))

    def batch(self, indices: Array, rng: np.random.Generator | None = None) -> Batch:
        rows = self.rows[indices].tolist()
        inputs, targets = [], self.labels[indices]
        with keyed_globals("batch", None if rng is None else int(rng.integers(2**63))):
            for place, row in enumerate(rows):
                if rng is None:  # an example is then the same in whichever batch it comes
                    rekey_globals("example", row)
                value, target = self._pair(row)
                inputs.append(self._input(value, row))
                targets[place] = self._target(target, row)
                if inputs[-1].shape != self.shape:
                    raise DataError(
                        f"{self.where} has an input of shape {tuple(inputs[-1].shape)} in example {row}, "
                        f"but of {self.shape} in example 0. Resize or pad them to one shape."
                    )
        stacked = torch.stack(inputs) if inputs else torch.empty(0, *self.shape)
        if not (finite := stacked.isfinite()).all():
            row = rows[int(finite.logical_not().nonzero()[0, 0])]
            raise DataError(f"{self.where} has NaN or an infinity in example {row}. Mend or remove it.")
        if self.crops and rng is not None:
            stacked = crop_and_flip(stacked.permute(0, 2, 3, 1), rng).permute(0, 3, 1, 2)
        return stacked.to(self.device), torch.from_numpy(targets).to(self.device)

    def to(self, device: torch.device | str) -> Self:
        return self.replaced(device=torch.device(device))

    def contents(self) -> Iterator[Array]:
        if self._inputs_digest is None and (stored := _stored_inputs(self.dataset)):
            yield from (*stored, self.sample().cpu().numpy())  # the sample shows the Dataset's transforms
            return
        with keyed_globals("data"):
            digest = self._inputs_digest or self._read_all()[1]
        yield np.frombuffer(digest, np.uint8)

    def _pair(self, row: int) -> Sequence[Any]:
        pair = self.dataset[row]
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise DataError(
                f"{self.where} must give (input, target), but example {row} is {_describe(pair)}."
            )
        return pair

    def _input(self, value: Any, row: int) -> Tensor:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            value = torch.from_numpy(np.array(value))
        if not isinstance(value, Tensor) or value.dtype == torch.uint8:
            raise DataError(
                f"{self.where} has {_describe(value)} as its input in example {row}. Give the Dataset a "
                "transform that makes float tensors, such as torchvision's ToTensor."
            )
        # A copy, because a Dataset may fill the same buffer for every example.
        dtype = torch.float32 if value.is_floating_point() else torch.int64
        return value.detach().as_subclass(Tensor).to("cpu", dtype, copy=True)

    def _target(self, value: Any, row: int) -> Array:
        target = _numbers(value)
        if not (np.isfinite(target).all() if self.classes is None else 0 <= target.item() < self.classes):
            allowed = "finite" if self.classes is None else f"from 0 to {self.classes - 1}"
            raise DataError(f"{self.where} has the target {target} in example {row}. It must be {allowed}.")
        return target.reshape(self.labels.shape[1:])

    def _labels(self) -> Array:
        """Take the labels from the Dataset's `targets` if those seem right, which saves reading every input."""
        listed, total = _listed_targets(self.dataset), len(self.dataset)
        if listed is not None and all(
            np.array_equal(listed[row], _numbers(self._pair(row)[1])) for row in spread(total, 32).tolist()
        ):
            return listed
        targets, self._inputs_digest = self._read_all()
        if len(shapes := {target.shape for target in targets}) > 1:
            raise DataError(f"{self.where} has targets of several shapes, such as {sorted(shapes)[:2]}.")
        return np.stack(targets)

    def _read_all(self) -> tuple[list[Array], bytes]:
        """Read every example, and return the targets with a digest of the inputs."""
        targets, digest = [], xxhash.xxh3_128()
        for row in range(len(self.dataset)):
            value, target = self._pair(row)
            targets.append(_numbers(target))
            digest.update(self._input(value, row).contiguous().numpy().tobytes())
        return targets, digest.digest()


def _stored_inputs(dataset: Any) -> list[Array]:
    """What a Dataset in torchvision's style makes its inputs from: the array `data`, or the files in `samples`."""
    if type(dataset) is Subset:
        whole = _stored_inputs(dataset.dataset)
        return whole and [*whole, np.asarray(dataset.indices, np.int64)]
    if not getattr(type(dataset).__getitem__, "__module__", "").startswith("torchvision."):
        return []  # the user's own method may read anything
    data, samples = getattr(dataset, "data", None), getattr(dataset, "samples", None)
    data = data.numpy(force=True) if isinstance(data, Tensor) and data.dtype != torch.bfloat16 else data
    if (
        isinstance(data, np.ndarray)
        and data.dtype.kind in "biuf"
        and data.ndim > 1
        and len(data) == len(dataset)
    ):
        return [data]
    pairs = (
        isinstance(samples, list) and len(samples) == len(dataset) and all(type(s) is tuple for s in samples)
    )
    if pairs and samples and all(isinstance(s[0], str | Path) and os.path.isfile(s[0]) for s in samples):
        paths = [os.path.abspath(sample[0]) for sample in samples]
        return [file_digests(Path(os.path.commonpath(paths)), paths, {})]
    return []


def _listed_targets(dataset: Any) -> Array | None:
    if type(dataset) is Subset:
        whole = _listed_targets(dataset.dataset)
        return None if whole is None else whole[np.asarray(dataset.indices)]
    targets = getattr(dataset, "targets", None)
    if getattr(dataset, "target_transform", None) or not isinstance(targets, list | np.ndarray | Tensor):
        return None
    try:
        return _numbers(targets) if len(targets) == len(dataset) else None
    except ValueError:  # ragged, so not what the examples give
        return None


def _stated_classes(dataset: Any) -> int | None:
    """What the Dataset's `classes` says: a number, or a list of names as in torchvision."""
    if type(dataset) is Subset:
        return _stated_classes(dataset.dataset)
    classes = None if getattr(dataset, "target_transform", None) else getattr(dataset, "classes", None)
    if isinstance(classes, list | tuple):
        return len(classes)
    return classes if isinstance(classes, int) else None


def _numbers(value: Any) -> Array:
    return np.array(value.numpy(force=True) if isinstance(value, Tensor) else value)


def _describe(value: Any) -> str:
    if isinstance(value, tuple | list | Mapping):
        return f"a {type(value).__name__} of {len(value)}"
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor"
    return f"an object of type {type(value).__name__}"
