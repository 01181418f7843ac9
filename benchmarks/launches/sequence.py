"""Reads a sequence. Each line of its file is one step, and blocks are numbered as they are allocated.

allocate BYTES
free BLOCK
launch KERNEL MICROSECONDS BLOCK...    kernel 0 is a copy or a fill; the time is that on the card
round
"""

import lzma
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parent / "recorded"


class Step(NamedTuple):
    action: str
    blocks: list[int]
    kernel: int = 0
    seconds: float = 0


@dataclass
class Sequence:
    steps: list[Step]
    sizes: list[int]

    @property
    def peak(self) -> int:
        signs = {"allocate": 1, "free": -1}
        return max(
            accumulate(
                signs[step.action] * self.sizes[step.blocks[0]] for step in self.steps if step.action in signs
            )
        )


def names() -> list[str]:
    return sorted(path.name.removesuffix(".xz") for path in FOLDER.glob("*.xz"))


def read(name: str) -> Sequence:
    steps, sizes = [], []
    with lzma.open(FOLDER / f"{name}.xz", "rt") as lines:
        for line in lines:
            action, *words = line.split()
            numbers = [int(word) for word in words]
            if action == "allocate":
                steps.append(Step(action, [len(sizes)]))
                sizes += numbers
            elif action == "launch":
                steps.append(Step(action, numbers[2:], numbers[0], numbers[1] / 1e6))
            else:
                steps.append(Step(action, numbers))
    return Sequence(steps, sizes)
