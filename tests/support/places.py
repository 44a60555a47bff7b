"""Where the repository's files are."""

from pathlib import Path

SUPPORT = Path(__file__).resolve().parent
ROOT = SUPPORT.parents[1]
STORED = ROOT / "tests/stored"
