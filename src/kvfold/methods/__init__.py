"""What a recipe can name: formats, scorers, attention methods and placements. Each method is one file."""
