"""Programs of other kinds than the pager was tuned on, written with no thought of it.

In each module, `start` starts CUDA, and `build` returns what runs one round.
"""
