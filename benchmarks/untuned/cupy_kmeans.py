"""k-means over 8 million points in CuPy, chunk by chunk. A round is two of Lloyd's iterations."""

from collections.abc import Callable

import cupy

CHUNKS, ROWS, FEATURES, CLUSTERS = 32, 1 << 18, 128, 256


def start() -> None:
    cupy.cuda.runtime.deviceSynchronize()


def improved(centres: cupy.ndarray, chunks: list[cupy.ndarray]) -> cupy.ndarray:
    sums, counts = cupy.zeros_like(centres), cupy.zeros(CLUSTERS, "float32")
    labels, ones = cupy.arange(CLUSTERS), cupy.ones(ROWS, "float32")
    offsets = (centres * centres).sum(axis=1) / 2
    for points in chunks:
        nearest = (points @ centres.T - offsets).argmax(axis=1)
        members = (nearest[:, None] == labels).astype("float32")
        sums += members.T @ points
        counts += ones @ members
    return sums / cupy.maximum(counts, 1)[:, None]


def build() -> Callable[[], float]:
    random = cupy.random.RandomState(0)
    chunks = [random.standard_normal((ROWS, FEATURES), dtype="float32") for _ in range(CHUNKS)]
    centres = chunks[0][:CLUSTERS].copy()
    cupy.cuda.runtime.deviceSynchronize()

    def iterate() -> float:
        nonlocal centres
        for _ in range(2):
            centres = improved(centres, chunks)
        return float(centres.get().sum(dtype="float64"))

    return iterate
