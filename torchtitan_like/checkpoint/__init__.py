"""Checkpoints that do not depend on the layout. docs/checkpoints.md gives the format.

`resume` decides what a run starts from, and `save` when and how it is written. Under them, `folder`
looks after the step-N folders, `stored` is one of them, and `tensors` is the part that DCP writes.
A first reading can skip `hugging_face`, which reads a downloaded model's weights.
"""

from torchtitan_like.checkpoint.folder import lock_folder
from torchtitan_like.checkpoint.resume import Start, find_start
from torchtitan_like.checkpoint.save import Saver, open_saver
from torchtitan_like.checkpoint.state import Progress

__all__ = ["Progress", "Saver", "Start", "find_start", "lock_folder", "open_saver"]
