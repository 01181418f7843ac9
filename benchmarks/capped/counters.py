"""What the pool has paged."""

from ..report import GIB

TITLES = {"GiB in": 0, "GiB out": 0, "paging s": 0}


def paging_counters() -> dict[str, float]:
    """Leaves out those that an older release lacks."""
    import vrampool

    stats = vrampool.stats()
    names = ("paged_in", "paged_out", "paging_seconds")
    return {name: getattr(stats, name) for name in names if hasattr(stats, name)}


def paged_since(before: dict[str, float]) -> dict[str, float]:
    return {name: count - before[name] for name, count in paging_counters().items()}


def paging_cells(rounds: list[dict[str, float]]) -> list[str]:
    """The mean of these rounds, under TITLES."""

    def cell(name: str, unit: int, digits: int) -> str:
        counts = [paged[name] for paged in rounds if name in paged]
        return f"{sum(counts) / len(counts) / unit:.{digits}f}" if counts else ""

    return [cell("paged_in", GIB, 2), cell("paged_out", GIB, 2), cell("paging_seconds", 1, 3)]
