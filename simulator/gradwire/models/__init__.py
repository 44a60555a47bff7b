"""The built-in models, and the `[model]` table that chooses one of them or the user's own."""

from gradwire.models.model import Model

__all__ = ["Model"]
