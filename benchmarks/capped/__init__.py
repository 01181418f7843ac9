"""Runs a program round by round in a process of its own, under a cap, with others ready for their turn."""
