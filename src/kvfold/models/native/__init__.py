"""The native decoder's Python side."""
