"""A small PyTorch-native trainer for language models. Start reading at `train.py`."""

import os

# From torch 2.15 on, "nccl" means a new backend unless this is set before torch is imported. That
# backend has another flight recorder than the watchdog reads, and connects even unused groups.
os.environ.setdefault("TORCH_DIST_USE_NCCL2", "0")
