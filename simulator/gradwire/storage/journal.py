"""An append-only file of JSON records, one a line, each after its CRC-32. A torn end is never read."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from gradwire.storage.files import writing

Record = dict[str, Any]


def encode(record: Record) -> bytes:
    """Encode a record as a line of the journal."""
    text = json.dumps(record, separators=(",", ":")).encode()
    return b"%08x %s\n" % (zlib.crc32(text), text)


def read(file: IO[bytes], offset: int = 0) -> Iterator[tuple[Record, int]]:
    """Yield each record from `offset` on, with the offset of its end, up to the first that is damaged."""
    file.seek(offset)
    for line in file:
        text = line[9:-1]
        if not text or line != b"%08x %s\n" % (zlib.crc32(text), text):
            return
        offset += len(line)
        yield json.loads(text), offset


class Journal:
    """Appends to a file whose first `length` bytes are whole records. Anything after them is dropped."""

    def __init__(self, path: Path, length: int = 0) -> None:
        self.path, self.length = path, length
        with writing(path):
            self._file = path.open("ab", buffering=0)
            self._file.truncate(length)

    def append(self, record: Record) -> None:
        """Hand a record to the system, where it outlasts this process."""
        line = memoryview(encode(record))
        with writing(self.path):
            try:
                written = 0
                while written < len(line):
                    written += self._file.write(line[written:])
            except BaseException:
                with suppress(OSError):
                    self._file.truncate(self.length)
                raise
        self.length += len(line)

    def sync(self) -> None:
        """Wait until the records are on the disk."""
        with writing(self.path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        """Close the file."""
        self._file.close()
