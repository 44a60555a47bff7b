"""The user's own code behind a config: the files that it names, and those that they import.

PyTorch, numpy and other installed libraries are left out. The log has their versions.
"""

import ast
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from gradwire.config import registry
from gradwire.config.options import Plugin, parts
from gradwire_experiments.config.run_config import Config
from gradwire_experiments.results.labels import flatten

_VERSIONED = {"gradwire", "gradwire_algorithms", "gradwire_experiments", "numpy", "torch", "torchvision"}
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


class Source(NamedTuple):
    """Some code that a key of the config depends on. Its `name` stays the same when its folder moves."""

    key: str
    name: str
    place: str  # for people
    text: bytes


class _Module(NamedTuple):
    name: str
    path: Path


# Each file as it was when its module was imported, with the module's spec, which a reload replaces.
_imported: dict[_Module, tuple[object, bytes]] = {}
_imports_of_files: dict[_Module, list[_Module]] = {}  # for each file that a reference has loaded


def read(config: Config) -> list[Source]:
    """The code that this process would run for a config, even if its files have been edited since it was imported."""
    sources = []
    for key, place, attribute in _references(config):
        if root := _root(place):
            sources += _sources(key, root, attribute)
        elif thing := getattr(sys.modules.get(place), attribute, None):
            sources += [Source(key, attribute, attribute, _typed_in(thing))] * (place == "__main__")
    return sources


def forget_edited() -> None:
    """Have a `file.py:Name` imported anew if its code has been edited, as happens beside a notebook."""
    for root, modules in list(_imports_of_files.items()):
        if any(module in _imported and _imported[module][1] != _on_disk(module) for module in modules):
            importlib.invalidate_caches()
            for module in _imports_of_files.pop(root):
                if module.name != "__main__":
                    sys.modules.pop(module.name, None)


def _references(config: Config) -> Iterator[tuple[str, str, str]]:
    """Each key that names code, with its file or module and the name in it."""
    for key, value in flatten(
        config.table() | {"hooks": {str(n): hook.table() for n, hook in enumerate(config.hooks)}}
    ):
        if isinstance(value, str) and (found := re.fullmatch(r"(.+\.py|[\w.]+):(\w+)[\w.<>]*", value)):
            yield key, found[1], found[2]
    for key, part in parts(config):
        if isinstance(part, Plugin) and not registry.is_reference(part.plugin_name()):  # from an entry point
            yield f"{key}.name", type(part).__module__, type(part).__name__


def _root(place: str) -> _Module | None:
    if not place.endswith(".py"):
        file = getattr(sys.modules.get(place), "__file__", None)
        return _Module(place, Path(file)) if file and not _is_library(place) else None
    path, script = Path(place).resolve(), getattr(sys.modules["__main__"], "__file__", None)
    name = registry.module_name(path)
    is_script = name not in sys.modules and script and Path(script).resolve() == path
    return _Module("__main__" if is_script else name, path)


def _sources(key: str, root: _Module, attribute: str) -> list[Source]:
    if _LIBRARY_FOLDERS & set(root.path.parts):  # a plugin's installed package counts whole
        top = next(path for path in (root.path, *root.path.parents) if path.parent.name in _LIBRARY_FOLDERS)
        modules = [_Module(root.name, path) for path in sorted(top.rglob("*.py")) or [top]]
        return [
            Source(key, m.path.relative_to(top.parent).as_posix(), str(m.path), _text(m)) for m in modules
        ]
    texts, modules = {root: _without_launching(_text(root), attribute)}, [root]
    for module in modules:
        for other in _imports(module, texts[module]):
            if other.path not in (known.path for known in modules):
                texts[other] = _text(other)
                modules.append(other)
    if root.name == registry.module_name(root.path):
        _imports_of_files[root] = modules
    return [Source(key, root.path.name if m == root else m.name, str(m.path), texts[m]) for m in modules]


def _text(module: _Module) -> bytes:
    if (loaded := sys.modules.get(module.name)) is None:
        return _on_disk(module)
    mark = loaded.__spec__ or loaded
    if module not in _imported or _imported[module][0] is not mark:
        _imported[module] = mark, _on_disk(module)
    return _imported[module][1]


def _on_disk(module: _Module) -> bytes:
    with suppress(OSError):
        return module.path.read_bytes()
    return b""


def _imports(module: _Module, text: bytes) -> Iterator[_Module]:
    """The user's modules that one imports anywhere in its text, or has imported by a computed name."""
    is_package, names = module.path.stem == "__init__", list[str]()
    for name in _imported_names(text):
        with suppress(ImportError):
            names.append(
                importlib.util.resolve_name(
                    name, module.name if is_package else module.name.rpartition(".")[0]
                )
            )
    if (loaded := sys.modules.get(module.name)) and not is_package and text == _text(module):
        names += [value.__name__ for value in vars(loaded).values() if isinstance(value, ModuleType)]
    for name in (module.name, *names):  # importing a module runs its packages' files too
        yield from _find(name)


def _find(name: str) -> Iterator[_Module]:
    """The user's modules along a dotted name, without importing any."""
    top, *rest = name.split(".")
    if _is_library(top) or top == "__main__":
        return
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return
    if spec is None or _LIBRARY_FOLDERS & set(Path(spec.origin or "").parts):
        return
    if spec.has_location and spec.origin:
        yield _Module(top, Path(spec.origin))
    folders = [
        Path(f) for f in spec.submodule_search_locations or () if not _LIBRARY_FOLDERS & set(Path(f).parts)
    ]
    for depth, part in enumerate(rest, 2):
        folders = [folder / part for folder in folders]
        files = [
            file for f in folders for file in (f / "__init__.py", f.with_name(f"{part}.py")) if file.is_file()
        ]
        yield from (_Module(".".join(name.split(".")[:depth]), file) for file in files[:1])


def _is_library(name: str) -> bool:
    top = name.partition(".")[0]
    return top in _VERSIONED or top in sys.stdlib_module_names


@cache
def _imported_names(text: bytes) -> list[str]:
    """`from a import b` gives "a.b", which may be a module. A relative name keeps its dots."""
    names = []
    for node in ast.walk(_parsed(text)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = "." * node.level + (f"{node.module}." if node.module else "")
            names += [start + alias.name for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            names += [
                a.value for a in node.args[:1] if isinstance(a, ast.Constant) and isinstance(a.value, str)
            ]
    return [name for name in names if name]


@cache
def _without_launching(text: bytes, attribute: str) -> bytes:
    """Of a script that also starts runs, only the statements that `attribute` uses: its seeds and rounds may change."""
    if not any(name.startswith("gradwire_experiments") for name in _imported_names(text)):
        return text
    statements, needed, used = _parsed(text).body, {attribute, "*"}, list[ast.stmt]()
    while more := [each for each in statements if each not in used and needed & set(_changed_names(each))]:
        used += more
        needed |= {node.id for each in more for node in ast.walk(each) if isinstance(node, ast.Name)}
    return "\n".join(ast.unparse(each) for each in statements if each in used).encode()


def _changed_names(node: ast.AST) -> Iterable[str]:
    """The global names that a statement binds, or whose objects it assigns into or calls a method of."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.alias):
        return [node.asname or node.name.partition(".")[0]]
    target = node if isinstance(getattr(node, "ctx", None), ast.Store) else None
    if (
        isinstance(node, ast.Expr)
        and isinstance(node.value, ast.Call)
        and isinstance(node.value.func, ast.Attribute)
    ):
        target = node.value.func.value if isinstance(node.value.func.value, ast.Name) else None
    while isinstance(target, ast.Attribute | ast.Subscript):
        target = target.value
    if isinstance(target, ast.Name):
        return [target.id]
    return [name for child in ast.iter_child_nodes(node) for name in _changed_names(child)]


def _parsed(text: bytes) -> ast.Module:
    with suppress(
        SyntaxError, ValueError
    ):  # a compiled module, or one that Python will refuse when it is imported
        return ast.parse(text)
    return ast.Module([], [])


def _typed_in(thing: object) -> bytes:
    """The source of a notebook's function, or of its class's methods."""
    members = (
        [m for base in thing.__mro__ for m in vars(base).values()] if isinstance(thing, type) else [thing]
    )
    texts = []
    for member in members:
        with suppress(OSError):
            if inspect.isfunction(member) and member.__module__ == "__main__":
                texts.append(inspect.getsource(member))
    return "".join(texts).encode()
