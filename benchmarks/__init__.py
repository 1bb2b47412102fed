"""The published benchmarks. `python -m benchmarks` measures them, and `benchmarks.report` writes the tables."""
