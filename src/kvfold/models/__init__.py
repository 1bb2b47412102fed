"""The seams with transformers. Nothing outside this package knows its insides."""
