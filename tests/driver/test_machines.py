"""Machines that differ from the usual one, each as a mode of the simulated device."""

import textwrap

import pytest
from support import run_python

PRELUDE = """
import pytest, vrampool
from support import GIB, MIB, Stream, holds_only, simulator
from vrampool import _cli, _core

def doctor():
    _cli.main(["doctor"])

def use_memory(device=0):
    pool, stream = vrampool.pool(device=device), Stream(device)
    blocks = [pool.allocate(8 * MIB, stream) for _ in range(8)]
    del blocks[::2]
    stream.fill(large := pool.allocate(32 * MIB, stream), 3)
    assert holds_only(large, 3)
    return "pages" if pool.reserved == 64 * MIB else "slabs"  # only pages can be stitched

machine = simulator.machine()
"""


def run_on(machine, code, **variables):
    """Pools ask only once what the machine can do, so each needs a process."""
    lines = [PRELUDE, machine, "simulator.set_machine(machine)", textwrap.dedent(code)]
    lines.append("assert simulator.report().violations == []")
    settings = {"VRAMPOOL_SIMULATED_MEMORY": "1GiB", "COLUMNS": "1000"} | variables
    return run_python("\n".join(lines), **settings).stdout


MACHINES = {
    "usual": ("", "pages", ["pages for file descriptors, RDMA, in 4.00 GiB"]),
    "NVLink fabric": (
        "machine.advertised.fabric = True",
        "pages",
        ["pages for file descriptors, RDMA, fabric handles, in"],
    ),
    "fabric with no IMEX channel": (
        "machine.advertised.fabric = machine.fails_to_create.fabric = True",
        "pages",
        ["pages for file descriptors, RDMA, in", "not a page for file descriptors, RDMA, fabric handles: "],
    ),
    "WSL2": (
        "machine.fails_to_open.rdma = True",
        "pages",
        ["pages for file descriptors, in", "not a page for file descriptors, RDMA: ", "refused to open"],
    ),
    "only plain pages": (
        "machine.fails_to_open.rdma = machine.fails_to_create.descriptor = True",
        "pages",
        ["plain pages, in", "not a page for RDMA: "],
    ),
    "no page opens": (
        "machine.opens_pages = False",
        "slabs",
        ["slabs, since no page would do", "not a plain page: "],
    ),
    "no pages": ("machine.has_pages = False", "slabs", ["slabs, since its driver can't map pages"]),
    "Jetson": ("machine.addresses = 2 * GIB", "pages", ["in 1.00 GiB of addresses", "not 3.00 GiB of addr"]),
    "too few addresses": ("machine.addresses = GIB", "slabs", ["slabs, since", "not 2.00 GiB of addresses"]),
}


@pytest.mark.parametrize("name", MACHINES)
def test_the_pool_takes_the_best_memory_that_works_and_the_doctor_says_why(name):
    machine, mapping, reasons = MACHINES[name]
    code = f"""
        doctor()
        assert (simulator.report().address_bytes, _core.has_context(0)) == (0, False)
        assert use_memory() == {mapping!r}
    """
    output = run_on(machine, code, VRAMPOOL_SIMULATED_DEVICES="1")
    assert ("mapped pages" if mapping == "pages" else "plain slabs") in output
    assert [reason for reason in reasons if reason not in output] == [], output


@pytest.mark.parametrize("mapping", ["pages", "slabs"])
def test_an_integrated_device_gives_what_the_page_cache_holds(mapping):
    code = """
        assert vrampool.device_memory() == (GIB - 200 * MIB, GIB)  # though its driver says 224 MiB
        pool = vrampool.pool()
        pool.allocate(32 * MIB).free()
        pool.allocate(GIB - 16 * MIB).free()
        with pytest.raises(vrampool.OutOfMemoryError):
            pool.allocate(GIB + MIB)
    """
    run_on("machine.page_cache = 800 * MIB", code, VRAMPOOL_MAPPING=mapping)


def test_an_integrated_device_waits_rather_than_fail_by_its_estimate():
    code = """
        pool, busy = vrampool.pool(), Stream(held=True)
        with pool.allocate(256 * MIB, busy) as block:
            simulator.fill(block.ptr, 1, 1, busy.ptr)
        assert pool.allocate(960 * MIB, Stream()).nbytes == 960 * MIB
    """
    run_on("machine.page_cache = 512 * MIB", code)


NO_PEERS = "machine.has_peer_access = False"
PLAIN_COPY = """
        source, target = (vrampool.pool(device=device).allocate(MIB) for device in (0, 1))
        source.write(bytes([7]) * MIB)
        def copy_as_cupy_does():
            simulator.plain_copy(1, target.ptr, source.ptr, MIB)
"""


def test_copies_cross_between_devices_with_no_peer_access():
    code = f"""{PLAIN_COPY}
        with pytest.raises(vrampool.Error, match="not open to the device"):
            copy_as_cupy_does()
        for value, stream in enumerate([None, 1, 2, Stream(0), Stream(1)]):
            source.write(bytes([value]) * MIB)
            vrampool.copy(target, source, stream=stream)
            assert holds_only(target, value)
    """
    run_on(NO_PEERS, code)


def test_a_library_that_makes_plain_copies_gets_slabs_where_there_is_no_peer_access():
    code = f"""
        _core.require_plain_copies()
        doctor()
        {PLAIN_COPY}
        copy_as_cupy_does()
        assert holds_only(target, 7)
        _core.require_plain_copies()
    """
    assert "can't copy them to a GPU with no peer access" in run_on(NO_PEERS, code)


def test_such_a_library_is_left_out_once_there_are_pages_but_pytorch_is_not():
    code = """
        import sys, types
        from vrampool import _adapters
        _core.is_simulated = _core.check_cuda_driver = lambda: False
        for library in ("cupy", "torch"):
            _adapters.LIBRARIES[library] = "json"
            sys.modules[f"vrampool._adapters.{library}"] = types.SimpleNamespace(
                check=lambda: None, hook=lambda: ("pooled", ""), is_hooked=lambda: True
            )
        vrampool.pool().allocate(MIB)
        assert vrampool.install("torch")["torch"].state == "pooled"
        with pytest.raises(vrampool.Error, match="can't put cupy on the pool: .* no peer access"):
            vrampool.install("cupy")
    """
    run_on(NO_PEERS, code)


@pytest.mark.parametrize(
    ("machine", "variables"),
    [("", {}), (NO_PEERS, {"VRAMPOOL_SIMULATED_DEVICES": "1"}), (NO_PEERS, {"VRAMPOOL_MAPPING": "pages"})],
)
def test_such_a_library_gets_pages_with_peers_or_alone_or_if_the_user_insists(machine, variables):
    code = """
        _core.require_plain_copies()
        assert use_memory() == "pages"
        _core.require_plain_copies()
    """
    run_on(machine, code, **variables)


def test_a_device_in_use_reaches_the_pool_of_another_though_it_has_none():
    code = """
        Stream(device=1)
        source, target = (vrampool.pool().allocate(MIB) for _ in range(2))
        source.write(b"reached")
        simulator.plain_copy(1, target.ptr, source.ptr, 7)
        assert (target.read(7), len(_core.existing_pools())) == (b"reached", 1)
    """
    run_on("", code)


def test_a_call_on_another_device_leaves_the_thread_where_it_was_with_no_context():
    code = """
        Stream(device=1)
        seen = []
        _core.call_on_device(1, lambda: seen.append(_core.current_device()))
        assert (seen, _core.current_device(), _core.has_context(0)) == ([1], 0, False)
    """
    run_on("", code)
