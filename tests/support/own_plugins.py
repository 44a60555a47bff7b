"""A tiny run, and a user's plugin that imports a package of its own."""

TINY = {
    "workers": 2,
    "rounds": 2,
    "batch_size": 2,
    "device": "cpu",
    "model": "logreg",
    "data": {"name": "synthetic", "examples": 8, "test_examples": 4, "classes": 2, "shape": [3]},
}


PLUGIN = """
from dataclasses import dataclass
from gradwire_algorithms import Mean
{imports}

@dataclass(frozen=True)
class Scaled(Mean):
    def aggregate(self, *arguments):
        {lazily}
        return factor() * super().aggregate(*arguments)
"""


def save_plugin(folder, imports="from factors import factor", lazily=""):
    (folder / "factors").mkdir()
    (folder / "factors/__init__.py").write_text("from .inner import factor\n")
    (folder / "scaled.py").write_text(PLUGIN.format(imports=imports, lazily=lazily))
    set_factor(folder, 1)
    return TINY | {"aggregator": "scaled.py:Scaled"}


def set_factor(folder, factor):
    (folder / "factors/inner.py").write_text(f"def factor(): return {factor}\n")
