"""Checkpoints that do not depend on the layout. docs/checkpoints.md gives the format.

`resume` decides what a run starts from, and `save` when and how it is written. Under them,
`folder`, `bucket` and `prune` look after the step-N folders. One checkpoint is a `record` of small
files, which needs no torch, and the `tensors` that DCP writes; `stored` opens both. `upgrade` knows
the earlier releases.
"""
