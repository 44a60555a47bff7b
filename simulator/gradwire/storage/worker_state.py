"""The state of this process's workers: in memory up to a budget, and on disk past it."""

import tempfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import torch

from gradwire.errors import StorageError
from gradwire.storage import blobs

Key = tuple[str, int]  # (name, worker)


class WorkerState:
    """Values by name and worker. Those used longest ago go to an unnamed file that dies with the process."""

    def __init__(self, device: torch.device, budget_bytes: float, folder: Path | None = None) -> None:
        self._device, self._budget_bytes, self.folder = device, budget_bytes, folder
        self._held: OrderedDict[Key, Any] = OrderedDict()
        self._sizes: dict[Key, int] = {}
        self._touched: set[Key] = set()
        self._places: dict[Key, tuple[int, int, int]] = {}  # offset, length and room in the file
        self._file: IO[bytes] | None = None
        self._file_bytes = 0
        self.held_bytes = 0

    def emptied(self) -> "WorkerState":
        """A store like this one, with nothing in it."""
        return WorkerState(self._device, self._budget_bytes, self.folder)

    def get(self, key: Key, init: Callable[[], Any]) -> Any:
        """The value, which the caller may change in place until the next `settle`."""
        if key in self._held:
            self.put(key, self._held[key])
        else:
            self.put(key, blobs.load(self._read(key), self._device) if key in self._places else init())
        return self._held[key]

    def put(self, key: Key, value: Any) -> None:
        """Replace the value."""
        self._held[key] = value
        self._held.move_to_end(key)
        self._touched.add(key)

    def settle(self) -> None:
        """Move values to disk until the rest are within the budget. Call it only while no worker is running."""
        while self._touched:
            key = self._touched.pop()
            size = blobs.measure(self._held[key], _describe(key))
            self.held_bytes += size - self._sizes.get(key, 0)
            self._sizes[key] = size
        while self.held_bytes > self._budget_bytes:
            key, value = self._held.popitem(last=False)
            self._write(key, blobs.dump(value, _describe(key)))
            self.held_bytes -= self._sizes.pop(key)

    def dump(self) -> Iterator[tuple[Key, bytes]]:
        """Every value's bytes, one at a time."""
        for key in sorted(self._held.keys() | self._places.keys()):
            yield key, blobs.dump(self._held[key], _describe(key)) if key in self._held else self._read(key)

    def restore(self, key: Key, data: bytes) -> None:
        """Take back a value that `dump` gave."""
        self.put(key, blobs.load(data, self._device))
        self.settle()

    def _read(self, key: Key) -> bytes:
        assert self._file
        offset, length, _ = self._places[key]
        self._file.seek(offset)
        return self._file.read(length)

    def _write(self, key: Key, data: bytes) -> None:
        offset, _, room = self._places.get(key, (0, 0, 0))
        if len(data) > room:
            offset, room = self._file_bytes, len(data)
            self._file_bytes += room
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
            self._file.seek(offset)
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            place = self.folder or tempfile.gettempdir()
            raise StorageError(f"cannot spill the workers' state to {place}: {error.strerror}.") from None
        self._places[key] = (offset, len(data), room)


def _describe(key: Key) -> str:
    return f'worker {key[1]}\'s state "{key[0]}"'
