"""Text files as people save them: in any of the usual encodings, with any line ends."""

import re
from pathlib import Path

import charset_normalizer

from gradwire.errors import ConfigError

LARGEST_BYTES = 16 * 2**20


def read_text(path: Path) -> str:
    """Read a file's text, with "\\n" for line ends and no byte-order mark."""
    try:
        with path.open("rb") as file:
            raw = file.read(LARGEST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {(error.strerror or str(error)).lower()}.") from None
    if len(raw) > LARGEST_BYTES:
        raise ConfigError(f"{path} is larger than the limit of {LARGEST_BYTES // 2**20} MiB.")
    match = charset_normalizer.from_bytes(raw, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if match is None or re.search(r"[\x00-\x08]", text := str(match)):
        raise ConfigError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8 text.")
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff").rstrip("\x1a"))
