"""Pretrained weights, new heads, and freezing what is below a head."""
