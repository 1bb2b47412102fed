"""`kvfold plan`: sizes and advice from a configuration alone. Nothing here imports torch."""
