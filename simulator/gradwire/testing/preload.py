"""What the fork server does once, so that the fresh processes of the checks start quickly."""

import contextlib
import gc

from gradwire.errors import ConfigError
from gradwire.settings.settings import Settings
from gradwire.testing import conformance  # noqa: F401

with contextlib.suppress(ConfigError):  # each process then reports it
    Settings()  # finds the entry points and builds the validators
gc.freeze()  # or each process's first collection would copy all of the server's memory
