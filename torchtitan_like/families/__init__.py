"""One file for each model that is more than Llama with a switch. config/families.py lists them.

`shared.py` has what several of them use, and `delta_rule.py` the kernels of Qwen3.5's recurrence.
"""
