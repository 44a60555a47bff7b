"""How a command ends: the exit code and the message for each kind of error."""

import sys
import traceback

from gradwire import launcher
from gradwire.errors import ConfigError, DataError, Diverged, GradwireError, Interrupted

FAILED, BAD_INPUT, DIVERGED = 1, 2, 3
INTERRUPTED = 75  # EX_TEMPFAIL: try again


def code(error: BaseException) -> int:
    """Return the exit code for an error."""
    if isinstance(error, Interrupted | KeyboardInterrupt):
        return INTERRUPTED
    if isinstance(error, Diverged):
        return DIVERGED
    return BAD_INPUT if isinstance(error, ConfigError | DataError) else FAILED


def describe(error: BaseException) -> str:
    """Return an error's message, followed by its notes on where it was raised."""
    text = str(error) if isinstance(error, GradwireError) else f"{type(error).__name__}: {error}"
    return " ".join([text, *getattr(error, "__notes__", ())])


def report(error: BaseException) -> int:
    """Print an error, once for the whole job if every rank has it, and give the exit code."""
    started = launcher.detect()
    if not isinstance(error, GradwireError):
        traceback.print_exception(error)
    elif not (error.everywhere and started and started.rank):
        print(f"gradwire: {describe(error)}", file=sys.stderr)
    sys.stderr.flush()
    return code(error)
