"""Placements, which move tokens to the next memory tier."""
