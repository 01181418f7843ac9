"""What the tests of traces share."""

import json
import os
import subprocess
import sys
from pathlib import Path

MIB = 1 << 20
# Written on a GPU by RMM and by PyTorch themselves.
RMM_LOG = Path(__file__).parents[1] / "samples" / "rmm_log.dev0.csv"
SNAPSHOT = Path(__file__).parents[1] / "samples" / "torch_snapshot.pickle.gz"
TRACES = Path(__file__).resolve().parents[2] / "benchmarks" / "traces"
PEAK_LIVE = {
    "cupy_signal": 11_233_111_327,
    "cupy_streams": 8_536_606_655,
    "gpt2_varlen": 24_712_356_640,
    "llama_generate": 8_012_144_408,
    "lora_checkpointed": 11_361_476_960,
    "mixed_pipeline": 19_034_275_547,
    "resnet_multiscale": 13_057_326_000,
}

# On device 0, PyTorch takes 64 MiB, CuPy takes 32 MiB, and PyTorch frees.
RECORDED = f"""\
Thread,Time,Action,Pointer,Size,Stream,Library,Device,Kind,Line
1,00:00:00.000000,reserved,,0,,,0,device,
1,00:00:01.000000,reserved,,{64 * MIB},,,0,device,
1,00:00:01.000000,allocate,0xa000,{64 * MIB},0x0,torch,0,device,"train, v2.py:3 (step)"
1,00:00:02.000000,reserved,,{100 * MIB},,,0,device,
1,00:00:02.000000,allocate,0xb000,{32 * MIB},none,cupy,0,device,filter.py:7 (blur)
2,00:00:03.000000,allocate,0xc000,{8 * MIB},0x5,torch,1,device,
2,00:00:04.000000,allocate,0xd000,{128 * MIB},none,torch,1,pinned,
2,00:00:05.000000,allocate,0xe000,{4 * MIB},none,numba,1,managed,
2,00:00:06.000000,free,0xd000,,none,torch,0,pinned,
1,25:00:00.000000,free,0xa000,,0x0,torch,0,device,
1,26:00:00.000000,reserved,,{36 * MIB},,,0,device,
"""

# Both regions sleep, CuPy works meanwhile, one region is freed asleep, and the other wakes and sleeps again.
SLEEPING = f"""\
Thread,Time,Action,Pointer,Size,Stream,Library,Device,Kind,Line,Region
1,00:00:00.000000,reserved,,{96 * MIB},,,0,device,,
1,00:00:01.000000,allocate,0xa000,{64 * MIB},0x0,torch,0,device,serve.py:3 (load),weights
1,00:00:02.000000,allocate,0xb000,{32 * MIB},0x0,torch,0,device,serve.py:9 (fill),"<i>kv, ""b""\"
1,00:00:03.000000,sleep,0xa000,{64 * MIB},0x0,torch,0,device,,weights
1,00:00:03.000000,sleep,0xb000,{32 * MIB},0x0,torch,0,device,,
1,00:00:03.000000,reserved,,{48 * MIB},,,0,device,,
1,00:00:04.000000,allocate,0xc000,{48 * MIB},none,cupy,0,device,filter.py:7 (blur),
1,00:00:05.000000,free,0xb000,,0x0,torch,0,device,,
1,00:00:06.000000,reserved,,{112 * MIB},,,0,device,,
1,00:00:06.000000,wake,0xa000,{64 * MIB},0x0,torch,0,device,,weights
1,00:00:07.000000,free,0xc000,,none,cupy,0,device,,
1,00:00:08.000000,sleep,0xa000,{64 * MIB},0x0,torch,0,device,,weights
"""

# The program pages as it starts, and again long after its last allocation. Device 1 pages too.
PAGING = f"""\
Time,Action,Pointer,Size,Device
0,reserved,,{64 * MIB},0
0,allocate,0xa000,{64 * MIB},0
0.5,paged out,,{32 * MIB},0
0.5,paging microseconds,,250000,0
2,allocate,0xb000,{MIB},1
3,paged out,,{MIB},1
19,paged in,,{8 * MIB},0
19,paged out,,{16 * MIB},0
20,paging microseconds,,1500000,0
"""


def save(folder, content):
    path = folder / "trace.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def command(*arguments, ulimit=None, **variables):
    """Runs `vrampool`. A variable set to None is removed."""
    environment = {name: value for name, value in {**os.environ, **variables}.items() if value is not None}
    words = [sys.executable, "-m", "vrampool", *map(str, arguments)]
    if ulimit:
        words = ["bash", "-c", f'ulimit {ulimit}; exec "$@"', "bash", *words]
    return subprocess.run(words, env=environment, capture_output=True, text=True)


def replay(*arguments, **variables):
    return command("replay", *arguments, **variables)


def figures(*arguments, **variables):
    result = replay(*arguments, "--json", **variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def error_line(result):
    assert result.returncode == 1
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert line.startswith("vrampool: error: ")
    return line
