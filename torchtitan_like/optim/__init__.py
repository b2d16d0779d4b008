"""The update: master weights, their initial values, clipping, rules, offload, the learning rate."""

from torchtitan_like.optim.optimizer import Optimizer
from torchtitan_like.optim.schedule import learning_rate
from torchtitan_like.optim.weights import Weight, make_weights

__all__ = ["Optimizer", "Weight", "learning_rate", "make_weights"]
