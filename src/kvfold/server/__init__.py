"""OpenAI's HTTP API. It needs the `serve` extra."""
