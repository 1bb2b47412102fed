"""The next tier of a pool, and the worker processes that attend to pages near their files."""
