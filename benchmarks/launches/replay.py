"""Plays a sequence on the simulated device, whose kernels only cost."""

import warnings
from itertools import pairwise
from typing import NamedTuple

from .sequence import Sequence

CARD_SPEED = 2e12  # of an ordinary kernel on the H100 that the sequences are from, in bytes a second
EVENT_SECONDS = 5e-6  # what the recording added to each launch


class Costs(NamedTuple):
    paged_in: int
    paged_out: int
    used_in_place: int  # once for each time that a kernel goes over it
    host_pages_made: int
    call_seconds: float


def costs_by_round(sequence: Sequence, cap: int) -> list[Costs]:
    """The first are for loading."""
    import vrampool
    from vrampool._core import simulator

    def so_far() -> Costs:
        stats, report = pool.stats(), simulator.report()
        if report.violations:
            raise RuntimeError(report.violations[0])
        in_place = report.bus_bytes - stats.paged_in - stats.paged_out
        return Costs(stats.paged_in, stats.paged_out, in_place, report.host_bytes_made, report.call_seconds)

    warnings.simplefilter("ignore")
    pool, stream, buffers = vrampool.pool(), simulator.create_stream(0), {}
    pool.limit, pool.overflow = cap, sequence.peak - cap * 3 // 4
    marks = [so_far()]
    for step in sequence.steps:
        if step.action == "round":
            marks.append(so_far())
        elif step.action == "allocate":
            buffers[step.blocks[0]] = pool.allocate(sequence.sizes[step.blocks[0]], stream)
        elif step.action == "free":
            del buffers[step.blocks[0]]
        else:
            arrays = [(buffers[block].ptr, sequence.sizes[block]) for block in step.blocks]
            # A kernel is taken to read as much as it had time for, in equal parts of all that it names.
            passes = (
                max(step.seconds - EVENT_SECONDS, 0) * CARD_SPEED / max(sum(size for _, size in arrays), 1)
            )
            simulator.touch(step.kernel, stream, arrays, passes)
    marks.append(so_far())
    return [
        Costs(*(now - then for then, now in zip(before, after, strict=True)))
        for before, after in pairwise(marks)
    ]
