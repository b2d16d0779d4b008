"""A small PyTorch-native Llama trainer. Start reading at `train.py`."""

from torchtitan_like import released

released.install()
