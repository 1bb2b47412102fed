"""Decides which requests run in each step. It sees integers only, and imports no torch."""
