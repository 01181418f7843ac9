"""The fewest bytes that a pager could bring to the card, if it knew the future and moved single bytes."""

import heapq

from .sequence import Sequence


def next_uses(sequence: Sequence) -> list[list[int]]:
    """For each block of each step, the step that next names it."""
    found, upcoming = [], {}
    for index, step in reversed(list(enumerate(sequence.steps))):
        found.append([upcoming.get(block, len(sequence.steps)) for block in step.blocks])
        upcoming.update(dict.fromkeys(step.blocks, index))
    return found[::-1]


def bytes_in_by_round(sequence: Sequence, cap: int) -> list[int]:
    """By Belady's rule: what is needed last goes first. The first figure is for loading."""
    on_card: dict[int, int] = {}
    due: dict[int, int] = {}
    latest_first: list[tuple[int, int]] = []
    held, rounds = 0, [0]
    for step, uses in zip(sequence.steps, next_uses(sequence), strict=True):
        if step.action == "round":
            rounds.append(0)
        elif step.action == "free":
            held -= on_card.pop(step.blocks[0])
            continue
        for block, use in zip(step.blocks, uses, strict=True):
            missing = sequence.sizes[block] - on_card.get(block, 0)
            rounds[-1] += missing if step.action == "launch" else 0
            held += missing
            on_card[block], due[block] = sequence.sizes[block], use
            heapq.heappush(latest_first, (-use, block))
        while held > cap:
            use, block = latest_first[0]
            if not on_card.get(block) or due[block] != -use:
                heapq.heappop(latest_first)
                continue
            leaving = min(on_card[block], held - cap)
            on_card[block] -= leaving
            held -= leaving
    return rounds
