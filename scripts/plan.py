#!/usr/bin/env python3
"""Rank the layouts of a job on some GPUs, without having them. See --help."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from torchtitan_like.tools.cli import main

if __name__ == "__main__":
    main(["plan", *sys.argv[1:]])
