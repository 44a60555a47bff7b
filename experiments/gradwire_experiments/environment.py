"""What a run's numbers depend on besides its config, as the log records it."""

import hashlib
import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from gradwire.errors import DataError
from gradwire.simulation import Simulation
from gradwire.storage.log import Log
from gradwire.transfer import weights
from gradwire_experiments import job
from gradwire_experiments.labels import flatten

# A change in one of these can change the rounding, or the random numbers.
_NUMERICS = {
    "torch": "PyTorch",
    "numpy": "numpy",
    "gradwire": "gradwire",
    "device": "the device type",
    "instructions": "the processor's instruction set",
    "threads": "the number of threads",
    "normalisation": "the normalisation",
}


def describe(sim: Simulation, table: Mapping[str, Any]) -> dict[str, Any]:
    """The software, the machine, the processes, and digests of the data and of the user's own files."""
    device, transport = sim.host.device, job.world(sim)
    normalisation = sim.dispatcher.data.train.normalisation
    return {
        **{package: version(package) for package in ("gradwire", "numpy")},
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "device": "xla" if sim.dispatcher.xla else device.type,
        "processor": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": sim.settings.threads,
        "processes": transport.size,
        "transport": transport.name,
        "data": sim.dispatcher.data.fingerprint(),
        "normalisation": normalisation and normalisation.table(),
        "files": file_digests(table),
    }


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Warnings on what has changed since the run last worked."""
    found = [
        f"{what} was {old[key]} and is now {new[key]}"
        for key, what in _NUMERICS.items()
        if old[key] != new[key]
    ]
    found += [
        f"the file in {key} has changed"
        for key, digest in new["files"].items()
        if old["files"].get(key) != digest
    ]
    return [f"{change}, so the results may differ from an unbroken run's." for change in found]


def changed_files(logged: Mapping[str, Any], table: Mapping[str, Any]) -> list[str]:
    """The config's keys whose files are no longer those of the `logged` environment."""
    return [key for key, digest in file_digests(table).items() if logged["files"].get(key) != digest]


def check_data(log: Log, fingerprint: str) -> None:
    """Refuse data other than what a run started with."""
    if log.environment["data"] != fingerprint:
        raise DataError(f"the data is not what the run in {log.folder} started with. Choose another --out.")


def file_digests(table: Mapping[str, Any]) -> dict[str, str]:
    """A digest of each plugin file, table and plan that the config names, by its key."""
    digests = {}
    for key, value in flatten(table):
        if isinstance(value, str) and (file := re.fullmatch(r"(.+\.py):\w+|(.+\.(?:[ct]sv|json))", value)):
            with suppress(OSError):
                digests[key] = hashlib.sha256(Path(file[1] or file[2]).read_bytes()).hexdigest()[:16]
    if "weights" in table["model"] and (digest := weights.digest(table["model"]["weights"])):
        digests["model.weights"] = digest
    return digests


def _processor() -> str:
    with suppress(OSError):
        if name := re.search(r"^model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return name[1]
    return platform.processor() or platform.machine()
