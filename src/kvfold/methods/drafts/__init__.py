"""Drafters, which guess the next tokens without running a model."""
