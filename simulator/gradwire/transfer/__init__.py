"""Hooks for transfer learning: a frozen backbone with cached features, and the best model of a run."""
