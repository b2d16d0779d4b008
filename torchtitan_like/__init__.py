"""A small PyTorch-native Llama trainer. Start reading at `train.py`."""
