"""`kvfold.Cache`, the paged KV cache behind it, and the forward passes that fill it."""
