"""What a user's Python file imports and uses, read from its text without running it."""

import ast
import symtable
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache

_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_Names = Callable[[ast.stmt], set[str]]


@cache
def imported_names(text: bytes) -> list[str]:
    """List the dotted names that a file imports anywhere.

    `from a import b` gives "a.b", which may be a module. A relative name keeps its dots.
    A name that is computed gives its constant start, and then "*".
    """
    names = []
    for node in ast.walk(_parsed(text)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = "." * node.level + (f"{node.module}." if node.module else "")
            names += [start + alias.name for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            names += map(_pattern, node.args[:1])
    return [name for name in names if name]


def starts_runs(text: bytes) -> bool:
    """Say whether a file imports the package that starts runs."""
    return any(name.startswith("gradwire_experiments") for name in imported_names(text))


def reads_run_length(text: bytes) -> bool:
    """Say whether a function in a file reads `horizon`, `rounds` or `epochs` of anything but `self`."""
    return any(
        isinstance(node, ast.Attribute)
        and node.attr in ("horizon", "rounds", "epochs")
        and ast.unparse(node.value) != "self"
        for function in ast.walk(_parsed(text))
        if isinstance(function, ast.FunctionDef | ast.Lambda)
        for node in ast.walk(function)
    )


@cache
def without_launching(text: bytes, attribute: str) -> bytes:
    """Keep only a script's statements that can affect `attribute`, so that its seeds and rounds are free to change."""
    if not starts_runs(text):
        return text
    statements = _parsed(text).body
    imports = [each for each in statements if isinstance(each, ast.Import | ast.ImportFrom)]
    imported = {name for each in imports for name in _changed_names(each, set())}

    def changes(statement: ast.stmt) -> set[str]:
        return set(_changed_names(statement, imported))

    launching = [each for each in statements if starts_runs(ast.unparse(each).encode())]
    launching = _reached(statements, launching, set(), _global_names, changes)
    acting = [each for each in statements if each not in launching and _acts_unseen(each, changes(each))]
    kept = _reached(statements, acting, {attribute, "*"}, changes, _global_names)
    return "\n".join(ast.unparse(each) for each in statements if each in kept).encode()


def _reached(
    statements: list[ast.stmt], start: list[ast.stmt], names: set[str], found_by: _Names, leads_to: _Names
) -> list[ast.stmt]:
    """Follow names from statement to statement, until no more are found."""
    reached, ways_in = list(start), {each: found_by(each) for each in statements}
    names = names.union(*map(leads_to, start))
    while more := [each for each in statements if each not in reached and names & ways_in[each]]:
        reached += more
        names = names.union(*map(leads_to, more))
    return reached


def _acts_unseen(statement: ast.stmt, changed: set[str]) -> bool:
    """Say whether a statement may change objects that it does not name, as a set-up call or a decorator can."""
    if isinstance(statement, _DEFINITIONS):
        return bool(statement.decorator_list)
    calls = any(isinstance(node, ast.Call) for node in ast.walk(statement))
    return calls and not changed and not ast.unparse(statement).startswith("print(")


def _global_names(node: ast.AST) -> set[str]:
    """Find the global names that a statement reads, or declares with `global`."""
    names, scopes = set[str](), [symtable.symtable(ast.unparse(node), "", "exec")]
    for scope in scopes:
        scopes += scope.get_children()
        used = [each for each in scope.get_symbols() if each.is_referenced() or each.is_declared_global()]
        names |= {each.get_name() for each in used if each.is_global()}
    return names


def _changed_names(node: ast.AST, imported: set[str], outermost: bool = True) -> Iterator[str]:
    """Yield the names that a statement binds, assigns into or, unless they are `imported`, calls a method of."""
    within = (name for child in ast.iter_child_nodes(node) for name in _changed_names(child, imported, False))
    if isinstance(node, _DEFINITIONS):
        yield node.name
        yield from set(within) & _global_names(node) if outermost else within
        return
    target = node if isinstance(getattr(node, "ctx", None), ast.Store) else None
    match node:
        case ast.alias(name=name, asname=asname):
            yield asname or name.partition(".")[0]
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name)))) if name not in imported:
            yield name
    while isinstance(target, ast.Attribute | ast.Subscript):
        target = target.value
    yield from [target.id] if isinstance(target, ast.Name) else within


def _pattern(name: ast.expr) -> str:
    match name:
        case ast.Constant(str(text)):
            return text
        case ast.JoinedStr([first, *_]) | ast.BinOp(first, ast.Add()):
            return _pattern(first).removesuffix("*") + "*"
    return "*"


def _parsed(text: bytes) -> ast.Module:
    with suppress(SyntaxError, ValueError):  # a compiled module, or one that Python will refuse to import
        return ast.parse(text)
    return ast.Module([], [])
