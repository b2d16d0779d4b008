"""What a trainer needs when a command starts it."""

import os
from pathlib import Path


def trainer_environment() -> dict[str, str]:
    """Ours, with this copy of the package and the allocator setting of the launch scripts."""
    search_path = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    return {
        "PYTORCH_ALLOC_CONF": "expandable_segments:True",
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
    }
