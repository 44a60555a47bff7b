"""Splitting a model into pipeline stages and placing them on unequal devices. It needs no torch."""
