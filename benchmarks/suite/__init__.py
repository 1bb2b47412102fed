"""Each module has `measure(record, inputs)`, and `tables(measured)`, which makes Markdown from what it recorded."""

NAMES = "llama_cpp", "weights", "serving", "recipes", "reuse", "stock", "simulator", "methods", "batch", "blending"
