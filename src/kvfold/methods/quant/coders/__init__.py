"""The encoders of coded pages, a file for each format, each with the programs that decode what it writes."""
