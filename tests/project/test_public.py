"""public.txt is the promise to users: a line for each public name, with its parameters. "=" marks a default."""

import importlib
import inspect
import pkgutil
import re
from functools import cache
from operator import attrgetter
from pathlib import Path

from torch import nn

import gradwire
from gradwire.data import Source
from gradwire.testing import Rig
from manual import PAGES, read
from places import ROOT

PACKAGES = [
    "gradwire",
    *(f"gradwire.{name}" for name in ("data", "kernels", "models", "testing")),
    "gradwire_algorithms",
    "gradwire_experiments",
]
LINES = (ROOT / "tests/public.txt").read_text().splitlines()
PROMISED = {line.partition("(")[0]: line for line in LINES}  # as "package:Name.member"


@cache
def instances():
    """Some members are set by a constructor, and their class does not show them."""
    data = Source.build({"name": "synthetic", "examples": 8, "shape": [1, 2, 2]}).load()
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 10))
    sim = gradwire.Simulation(model, data, gradwire.Settings(device="cpu"))
    errors = (gradwire.ConfigError(""), gradwire.Diverged(1, None))
    others = (Rig(), Rig().begin_round([0]), gradwire.Log(Path(), {}, {}), gradwire.Layout.flat(1), *errors)
    return {type(each): each for each in (sim, sim.dispatcher, sim.timer, *others)}


def find(name):
    package, _, path = name.partition(":")
    exported, _, member = path.partition(".")
    module = importlib.import_module(package)
    if exported not in module.__all__:
        raise AttributeError(exported)
    found = getattr(module, exported)
    if not member:
        return found
    return attrgetter(member)(found if hasattr(found, member) else instances().get(found, found))


def line(name, with_parameters):
    """A name's line as the code is today, or None if it is gone."""
    try:
        found = find(name)
    except AttributeError:
        return None
    if not with_parameters:
        return name
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else ...)
        for each in inspect.signature(found).parameters.values()
        if each.name != "self"
    ]
    return name + str(inspect.Signature(bare)).replace("Ellipsis", "")


def test_each_public_name_is_there_with_its_parameters():
    today = {promised: line(name, "(" in promised) for name, promised in PROMISED.items()}
    changed = {promised: now for promised, now in today.items() if now != promised}
    assert not changed, (
        "Users rely on these. Restore them or, if you only added an option, update public.txt."
    )


def test_each_exported_name_is_listed():
    exported = {
        f"{package}:{name}" for package in PACKAGES for name in importlib.import_module(package).__all__
    }
    assert not exported - PROMISED.keys(), (
        "These would be public for ever. If that is meant, add them to public.txt."
    )


def test_no_other_package_exports_names():
    for root in (package for package in PACKAGES if "." not in package):
        for found in pkgutil.iter_modules(importlib.import_module(root).__path__, f"{root}."):
            if found.ispkg and found.name not in PACKAGES:
                assert not hasattr(importlib.import_module(found.name), "__all__"), found.name


def test_the_manual_has_each_public_name():
    """The built-in plugins are described under their names in a config."""
    words = {
        w
        for page in PAGES
        for code in re.findall("`+([^`]+)`+", read(page))
        for w in re.findall(r"\w+", code)
    }
    names = {re.split("[:.]", name)[-1] for name in PROMISED if not name.startswith("gradwire_algorithms")}
    assert not names - words - {"__call__"}
