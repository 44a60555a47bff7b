"""Forking processes, and watching over them."""
