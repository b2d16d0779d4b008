"""The ranks and their hardware.

`world` joins the ranks and lays them out on a mesh, `collectives` communicates with gradients,
`shards` says which part of a parameter a rank holds, and `machine` what a rank runs on.
"""
