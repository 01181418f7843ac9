"""The name under which pickles of `Stats` find their dicts, in every version."""

from vrampool._pool.stats import FrozenBytes

__all__ = ["FrozenBytes"]
