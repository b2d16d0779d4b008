"""The update: master weights, their initial values, clipping, AdamW and the learning rate."""

from torchtitan_like.optim.adamw import AdamW
from torchtitan_like.optim.schedule import learning_rate
from torchtitan_like.optim.weights import Weight, make_weights

__all__ = ["AdamW", "Weight", "learning_rate", "make_weights"]
