"""Functions that a config names, and whose arguments are the other keys of its table."""

import inspect
import random
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gradwire import registry
from gradwire.errors import ConfigError, suggest
from gradwire.options import convert
from gradwire.randomness import Key, numpy_rng, rekey_torch


def absolute(reference: str) -> str:
    """The same reference, good from any working directory."""
    place, _, attribute = reference.rpartition(":")
    return f"{Path(place).expanduser().resolve()}:{attribute}" if place.endswith(".py") else reference


def load_function(reference: str) -> Callable[..., Any]:
    """The function, or class, that a table's `name` refers to."""
    try:
        function: Callable[..., Any] = registry.load(reference)
    except ConfigError as error:
        raise error.within("name") from None
    if not callable(function):
        raise ConfigError(f'"{reference}" must be a function, not {type(function).__name__}.', "name")
    return function


def parameters(function: Callable[..., Any]) -> dict[str, bool]:
    """The arguments that can be given by name, and whether each must be."""
    return {
        name: parameter.default is parameter.empty
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }


def match_arguments(
    function: Callable[..., Any],
    given: Mapping[str, Any],
    *,
    name: str,
    supplied: Collection[str],
    other_keys: Collection[str],
) -> dict[str, Any]:
    """`given`, spelt as `function` spells it, if nothing is unknown or missing.

    `supplied` are arguments that the caller fills in. `other_keys` are the table's own, for suggestions.
    """
    declared = parameters(function)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in inspect.signature(function).parameters.values())
    arguments = {}
    for spelt, value in given.items():
        key = spelt if spelt in declared else registry.match(spelt, declared)
        if key is None and not takes_any:
            raise ConfigError(f"{name} has no such option. {suggest(spelt, {*declared, *other_keys})}", spelt)
        if key is not None and key in arguments:
            raise ConfigError(f'is given twice, once as "{spelt}".', key)
        arguments[key or spelt] = (
            convert(key, Path | None, value) if key and _is_path(function, key) else value
        )
    for key, required in declared.items():
        if required and key not in arguments and key not in supplied:
            raise ConfigError(f"is missing, and {name} has no default for it.", key)
    return arguments


def _is_path(function: Callable[..., Any], key: str) -> bool:
    """An argument annotated as a `Path` is found as any path in a config is. Its annotation may be text."""
    annotation = inspect.signature(function).parameters[key].annotation
    return annotation in (Path, Path | None, "Path", "Path | None", "pathlib.Path")


def rekey_globals(*key: Key) -> None:
    """Key the global streams of torch, numpy and `random`: a user's function may draw from any of them."""
    words = numpy_rng(*key, "globals").integers(2**32, size=8, dtype=np.uint32)
    random.seed(words[:4].tobytes())
    np.random.seed(words[4:])
    rekey_torch(*key, device=torch.device("cpu"))


def global_states() -> object:
    """A value that changes whenever one of the global streams is drawn from."""
    numpy_state = [np.asarray(part).tobytes() for part in np.random.get_state()]
    return random.getstate(), numpy_state, torch.get_rng_state().numpy().tobytes()


@contextmanager
def keyed_globals(*key: Key) -> Iterator[None]:
    """Key the global streams for a block, and give the caller's back afterwards."""
    with borrowed_globals():
        rekey_globals(*key)
        yield


@contextmanager
def borrowed_globals() -> Iterator[None]:
    """Give the caller's global streams back after a block that keys them."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_state = torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
