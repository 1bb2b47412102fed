"""Attention backends. Each prepares a forward pass's metadata once, and then attends in each layer."""
