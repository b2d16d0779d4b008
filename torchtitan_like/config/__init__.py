"""Settings: what they are (`schema`), how they are read (`load`) and which go together (`rules`).

`resolve` fills in those that follow from the others.
Nothing here imports torch, so a typo fails at once.
"""

from torchtitan_like.config.load import load_config, to_toml
from torchtitan_like.config.schema import Config

__all__ = ["Config", "load_config", "to_toml"]
