"""Builds thrust_shards.cu, and runs it under `vrampool run`."""

import json
import os
import re
import subprocess
from pathlib import Path

from ..capped.inside import Round
from ..capped.run import ROUNDS, Run
from ..commands import VRAMPOOL_RUN, find_nvcc, output_of
from ..report import GIB, Failure, Timeout, tail

SOURCE = Path(__file__).with_name("thrust_shards.cu")
PEAK_IN_USE = re.compile(r"device \d+ +[\d.]+ GiB +([\d.]+) GiB")  # in the table of who used what


def build(folder: Path) -> Path:
    if not (nvcc := find_nvcc()):
        raise Failure("found no nvcc: put it on PATH, or set CUDA_HOME")
    program = folder / SOURCE.stem
    output_of([nvcc, "-std=c++17", "-O2", "-arch=native", SOURCE, "-o", program])
    return program


def measure(run: Run, program: Path, options: list[str], seconds: float, **environment: str) -> None:
    command = [*VRAMPOOL_RUN, *options, str(program)]
    try:
        child = subprocess.run(command, env=os.environ | environment, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired as expired:
        run.rounds = _rounds_in(expired.stdout or b"")
        if len(run.rounds) < ROUNDS:
            raise Timeout(f"no end in {seconds:g} s") from None
        return
    run.rounds, errors = _rounds_in(child.stdout), child.stderr.decode(errors="replace")
    if child.returncode:
        raise Failure(f"exit status {child.returncode}\n{tail(errors)}")
    if not (peak := PEAK_IN_USE.search(errors)):
        raise Failure(f"its memory was not the pool's\n{tail(errors)}")
    run.peak = int(float(peak[1]) * GIB)


def _rounds_in(output: bytes) -> list[Round]:
    return [Round(**json.loads(line)) for line in output.splitlines()]
