"""Whether a compressor, an aggregator or an algorithm keeps to the contract that makes its numbers right."""

import copy
import sys
from functools import partial
from typing import Any

import torch

from gradwire.config import registry
from gradwire.config.options import Count, convert, split_name
from gradwire.devices import reproducible
from gradwire.errors import ConfigError
from gradwire.plugins.aggregator import Aggregator
from gradwire.plugins.algorithm import Algorithm
from gradwire.plugins.compressor import Compressor
from gradwire.testing.replays import replay
from gradwire.testing.report import Finding, Report
from gradwire.testing.runs import aggregator_settings, algorithm_settings, unequal_weights
from gradwire.testing.vectors import VectorChecks

_KINDS = ("algorithm", "aggregator", "compressor")


def check(plugin: Any, *, workers: int = 8) -> Report:
    """For a test: raise `AssertionError`, with the reasons, unless the plugin passes every check.

    `plugin` is an instance, a class, a name, "file.py:Class", or a table as in a config.
    """
    __tracebackhide__ = True
    report = examine(plugin, workers=workers)
    if report.failures:
        raise AssertionError(report)
    return report


def examine(plugin: Any, *, workers: int = 8, measure: bool = False) -> Report:
    """Like `check`, but a failure is only reported. With `measure`, the figures include bias and speed."""
    plugin, workers = _build(plugin), convert("workers", Count, workers)
    _expect_importable(type(plugin))
    report = Report(plugin.table()["name"], _kind(plugin))
    if isinstance(plugin, Algorithm):
        algorithm_settings(plugin, workers)
    else:
        aggregator_settings(plugin, workers)
        checks = VectorChecks(partial(copy.deepcopy, plugin), unequal_weights(workers), report)
        with reproducible(torch.device("cpu"), threads=1):
            if checks.run() and measure:
                report.attempt("a million entries", checks.measure)
    if report.failures:
        reason = "resume, worker order and process count are checked when the rest passes."
        report.findings.append(Finding("runs", "skipped", reason))
    else:
        replay(plugin, workers, report)
    return report


def _build(value: Any) -> Aggregator | Algorithm:
    if isinstance(value, Aggregator | Algorithm):
        return value
    if isinstance(value, type):
        _expect_importable(value)
        value = registry.reference_to(value)
    name, _ = split_name(value)
    found = registry.find(name, _KINDS, "compressor, aggregator or algorithm")
    for base in (Aggregator, Algorithm):
        if isinstance(found, type) and issubclass(found, base):
            return base.build(value)
    raise ConfigError(f'"{name}" is not a subclass of gradwire.Compressor, Aggregator or Algorithm.')


def _kind(plugin: Aggregator | Algorithm) -> str:
    if isinstance(plugin, Compressor):
        return "compressor"
    return "aggregator" if isinstance(plugin, Aggregator) else "algorithm"


def _expect_importable(cls: type) -> None:
    if "." in cls.__qualname__ or not getattr(sys.modules.get(cls.__module__), "__file__", None):
        raise ConfigError(
            f"other processes cannot import {cls.__name__}. Define it at the top level of a .py file."
        )
