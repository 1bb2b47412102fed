"""Formats, which say how a token is stored, and the modifiers that change its basis first."""
