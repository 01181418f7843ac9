"""The pools, their blocks and their figures."""
