"""`vrampool doctor`."""

import ctypes
import os
import platform
import sys
import warnings
from collections.abc import Iterator

from rich.table import Table

import vrampool
from vrampool import _core
from vrampool._adapters import LIBRARIES
from vrampool._adapters.install import install
from vrampool._adapters.statuses import Status
from vrampool._base.errors import Error, OutOfMemoryError
from vrampool._cli.output import stderr, stdout
from vrampool._neighbours import joining

_TRAITS = {"descriptor": "file descriptors", "rdma": "RDMA", "fabric": "fabric handles"}


def doctor() -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row("Package", os.path.dirname(vrampool.__file__))
    table.add_row("Python", platform.python_version())
    for name in sorted(name for name in os.environ if name.startswith("VRAMPOOL_")):
        table.add_row(name, repr(os.environ[name]))

    is_usable = True
    # Libraries first, since they decide between pages and slabs.
    with stderr.status("Trying each library"):
        libraries = list(_libraries())
    try:
        for row in _devices():
            table.add_row(*row)
    except Error as error:
        table.add_row("Problem", str(error), style="red")
        is_usable = False
    for row in libraries:
        table.add_row(*row)
    stdout.print(table)
    if not is_usable:
        sys.exit(1)


def _libraries() -> Iterator[tuple[str, str]]:
    refusals = {}
    for library in LIBRARIES:
        try:
            install(library)  # only a library that is asked for by name is imported
        except Error as error:
            refusals[library] = Status("left out", str(error).partition(": ")[2])
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            statuses = install()
    except Error:  # a bad setting, which the devices' rows report
        return
    for library, status in statuses.items():
        if status.state == "on import":  # its import failed
            status = refusals.get(library, status)
        version = getattr(sys.modules.get(LIBRARIES[library]), "__version__", "")
        yield f"{library} {version}".strip(), f"{status.state}: {status.reason}"


def _devices() -> Iterator[tuple[str, str]]:
    """Creates no context unless every page is refused, so it spares the programs that are running."""
    is_real = _core.backend() == "cuda"
    yield "Driver", _cuda_version() if is_real else "the simulated device"
    for device in range(_core.device_count()):
        pool = _core.pool(_core.Kind.device, device)
        facts = [_cuda_name(device) if is_real else "simulated", _core.format_size(pool.capacity)]
        mapping, reasons = _mapping_of(pool)
        facts.append(mapping)
        facts.append(_limit_of(pool))
        yield f"Device {device}", ", ".join(facts)
        yield f"Device {device} uses", "\n".join(reasons)
    yield "Pinned memory", _limit_of(_core.pool(_core.Kind.pinned, 0))
    folder = _core.neighbours.folder()
    yield "Neighbours", joining.obstacle(may_create=True) or (f"met in {folder}" if folder else "left alone")


def _limit_of(pool: _core.Pool) -> str:
    limit = pool.limit()
    return "no limit" if limit is None else f"limit {_core.format_size(limit)}"


def _mapping_of(pool: _core.Pool) -> tuple[str, list[str]]:
    """What the pool takes from the driver, and why."""
    if not pool.maps_pages:
        if os.environ.get("VRAMPOOL_MAPPING") == "slabs":
            return "plain slabs", ["slabs, as VRAMPOOL_MAPPING asks"]
        return "plain slabs", ["slabs, since its driver can't map pages"]
    try:
        plan = _core.plan_pages(pool.device)
    except OutOfMemoryError:
        return "mapped pages", ["pages, if they work: the card is too full to try one"]
    refusals = [f"not {refusal}" for refusal in plan.refusals]
    if not plan.addresses:
        return "plain slabs", ["slabs, since no page would do", *refusals]
    traits = [name for trait, name in _TRAITS.items() if getattr(plan.traits, trait)]
    pages = f"pages for {', '.join(traits)}" if traits else "plain pages"
    return "mapped pages", [f"{pages}, in {_core.format_size(plan.addresses)} of addresses", *refusals]


def _cuda_version() -> str:
    version = ctypes.c_int()
    if ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version)):
        return "CUDA, of unknown version"
    return f"CUDA {version.value // 1000}.{version.value % 1000 // 10}"


def _cuda_name(device: int) -> str:
    name = ctypes.create_string_buffer(256)
    if ctypes.CDLL("libcuda.so.1").cuDeviceGetName(name, len(name), device):
        return "unnamed"
    return name.value.decode(errors="replace")
