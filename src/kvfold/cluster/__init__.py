"""The import path that `serve run` is given."""
