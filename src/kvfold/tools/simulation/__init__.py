"""A discrete-event simulator of a server, which runs the real policies. It imports no torch."""
