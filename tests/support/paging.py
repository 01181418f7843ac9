"""A program that pages."""

import vrampool
from support import MIB


def page():
    """Copies 24 MiB off the card and 8 MiB back."""
    pool = vrampool.pool()
    with vrampool.region("kept"):
        kept = pool.allocate(8 * MIB)
    with kept, vrampool.region("dropped"), pool.allocate(16 * MIB):
        vrampool.sleep("kept", "dropped")
        vrampool.wake("kept")
    return vrampool.stats()
