"""Errors, sizes, files and devices: what every other package uses."""
