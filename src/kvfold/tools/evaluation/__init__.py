"""Measurements of speed, size and fidelity."""
