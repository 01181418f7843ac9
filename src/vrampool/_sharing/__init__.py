"""Sharing device memory with another process of the same user.

The sender hands out a `Ticket`. The receiver shows it over a Unix socket, and gets a descriptor for each page
that it does not have yet. core/sharing/ holds that exchange, since either side may be busy with the GIL.
"""
