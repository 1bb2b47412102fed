"""The attention methods at work: the keys that a query reads, and the states that stand for the others."""
