"""Maintenance scripts that `make` runs. They are not installed."""
