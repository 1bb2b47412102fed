"""Serving from several replicas, after Mooncake (FAST 2025), on Ray Serve."""
