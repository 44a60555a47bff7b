"""The lock that allows one writer to a run's folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from gradwire.errors import StorageError
from gradwire.storage import files

_PATIENCE_SECONDS = 3.0  # the processes of a job that was killed may take a moment to go


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock during the block. The system releases it if the process dies."""
    lock = FileLock(folder / ".lock")
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=_PATIENCE_SECONDS)
        except Timeout:
            raise StorageError(
                f"another run is writing to {folder}. Wait for it, or choose another --out."
            ) from None
    try:
        yield
    finally:
        lock.release()
