"""What a query reads, and what is computed at all. Each class is the recipe part of the same name."""

from kvfold.methods.attention import DejaVu, Depth, Less, Linear, Longformer, MInference, Quest, Star

__all__ = ["DejaVu", "Depth", "Less", "Linear", "Longformer", "MInference", "Quest", "Star"]
