"""Recorded sequences of launches, on which the pager is worked out with no GPU."""
