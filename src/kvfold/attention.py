"""What a query reads, and what is computed at all. Importing a method's class here registers its name for recipes."""

from kvfold.methods.attention.base import AttentionMethod
from kvfold.methods.attention.dejavu import DejaVu
from kvfold.methods.attention.depth import Depth
from kvfold.methods.attention.less import Less
from kvfold.methods.attention.linear import Linear
from kvfold.methods.attention.longformer import Longformer
from kvfold.methods.attention.minference import MInference
from kvfold.methods.attention.quest import Quest
from kvfold.methods.attention.star import Star

__all__ = ["AttentionMethod", "DejaVu", "Depth", "Less", "Linear", "Longformer", "MInference", "Quest", "Star"]
