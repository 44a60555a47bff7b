"""The built-in models, and the `[model]` table that chooses one of them or the user's own."""

from gradwire.models.model import Model
from gradwire.models.zoo import MODELS

__all__ = ["MODELS", "Model"]
