"""The cache that users hold, and the forward passes that fill it."""
