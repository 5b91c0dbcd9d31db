"""Inspect a model without training it: `profile`, `show`, `probe` and `predict`."""
