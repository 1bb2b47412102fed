"""The HTTP APIs. Each translates its body to a `GenerationRequest`, and the outputs to its own reply."""
