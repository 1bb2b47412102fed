"""What a recipe can name: formats, eviction, attention methods and offloading."""
