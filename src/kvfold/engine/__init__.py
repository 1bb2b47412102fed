"""`Engine`: continuous batching of many requests on one pool of pages."""
