"""Changes of basis between a model's attention and what the cache attends to and stores."""
