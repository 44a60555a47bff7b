"""Data sets, their augmentation, and their partition among workers."""

from gradwire.data.examples import Data
from gradwire.data.partitions import Partition
from gradwire.data.resident import Arrays
from gradwire.data.shards import Shards
from gradwire.data.source import Source

__all__ = ["Arrays", "Data", "Partition", "Shards", "Source"]
