"""Scorers, which choose the tokens that stay, and the allocators that share out their budget."""
