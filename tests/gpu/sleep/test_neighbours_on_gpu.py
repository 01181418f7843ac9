"""Processes that make room for each other on a real card."""

import textwrap

import pytest
from support.launching import needs, run

pytestmark = needs("cupy")

HOLDER = """
import sys
watch({options})
import cupy
kept = cupy.arange(MIB)
cupy.empty(cupy.cuda.runtime.memGetInfo()[0] - 200 * MIB if {fills} else 0, "u1")
print(flush=True)
sys.stdin.readline()
assert int(kept.sum()) == MIB * (MIB - 1) // 2
"""
AROUND_A_HOLDER = """
import subprocess, sys
from support.launching import python
from support.neighbours import await_offer, command, top
holder = subprocess.Popen(python({holder!r}), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
holder.stdout.readline()
{code}
holder.communicate(b"\\n")
assert holder.returncode == 0
"""


def beside(options, fills, code, folder):
    holder = HOLDER.format(options=options, fills=fills)
    run(AROUND_A_HOLDER.format(holder=holder, code=textwrap.dedent(code)), VRAMPOOL_NEIGHBOURS=folder)


def test_top_sleep_and_wake_reach_a_real_process(tmp_path):
    code = """
        assert top()[holder.pid]["by_library"] == {"cupy": 8 * MIB}
        assert top()[holder.pid]["uuid"] in subprocess.check_output(["nvidia-smi", "-L"], text=True)
        for word, asleep in [("sleep", 8 * MIB), ("wake", 0), ("sleep", 8 * MIB)]:
            assert command(word, holder.pid).returncode == 0 and top()[holder.pid]["asleep"] == asleep
    """
    beside("", False, code, tmp_path)


def test_a_process_that_nothing_would_wake_refuses_to_sleep(tmp_path):
    code = """
        from support.neighbours import command
        import os
        vrampool.install("cupy")
        kept = vrampool.pool().allocate(MIB)
        assert "only the watch could wake it" in command("sleep", os.getpid()).stderr
    """
    run(code, VRAMPOOL_NEIGHBOURS=tmp_path, VRAMPOOL_INTERCEPT=0)


@pytest.mark.alone
def test_a_context_and_a_plain_allocation_get_room_from_one_that_shares(tmp_path):
    code = """
        await_offer(holder.pid)
        watch()
        import cupy
        plain = cupy.cuda.runtime.malloc(20 * GIB)
        assert int(cupy.ones(GIB, "u1").max()) == 1
    """
    beside("share=True", True, code, tmp_path)
