"""These run on one GPU or many. With fewer GPUs than ranks, the ranks share them."""

import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def needs_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
