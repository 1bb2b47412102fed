"""Attention methods, which change what a query reads and what is computed at all."""
