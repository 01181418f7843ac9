"""Persistent variables under real libraries."""

import random
import runpy
from pathlib import Path

import numpy
import pytest
from support import MIB, stall
from support.endless import endless_stream

import vrampool
from vrampool import _core

EXAMPLE = Path(__file__).resolve().parents[3] / "examples" / "running_total.py"


@pytest.mark.new_process
def test_the_example_uploads_once_and_never_downloads(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert capsys.readouterr().out.split(": ")[1:] == [
        "402.0, with 1 upload and 0 downloads\nAfter clear()",
        "6.0\n",
    ]


def test_the_initialiser_may_return_any_librarys_array_in_any_layout(torch, cupy):
    from numba import cuda

    model = numpy.arange(12, dtype="float32").reshape(3, 4)
    side = torch.cuda.Stream()

    def late_tensor():
        tensor = torch.from_numpy(model).cuda()
        stall(torch, side, 0.1)
        return (tensor + 0).requires_grad_().T

    initialisers = [
        late_tensor,
        lambda: cupy.asarray(model).T,
        lambda: cuda.to_device(model.T),
        lambda: torch.tensor(model).T,
    ]
    for number, initialiser in enumerate(initialisers):
        with torch.cuda.stream(side), vrampool.persistent(f"v{number}", initialiser).on_host("r") as array:
            assert array.tolist() == model.T.tolist()


def test_random_accesses_across_libraries_and_streams_agree_with_numpy(torch, cupy):
    variable, model = (
        vrampool.persistent("mixed", lambda: numpy.zeros(4096, "int64")),
        numpy.zeros(4096, "int64"),
    )
    choices, streams, seen = random.Random(3), [torch.cuda.Stream() for _ in range(3)], []
    for number in range(300):
        where, stream = choices.choice(["torch", "cupy", "numba", "host", None]), choices.choice(streams)
        mode = choices.choice(["r", "w", "rw"])
        access = variable.on_host(mode) if where == "host" else variable.on_device(mode, library=where)
        if where == "numba":
            stream = torch.cuda.default_stream()
        with torch.cuda.stream(stream), cupy.cuda.Stream.from_external(stream), access as array:
            if where == "host":
                tensor = torch.from_numpy(array if "w" in mode else array.copy())
            else:
                stall(torch, stream, 0.001)
                tensor = torch.from_dlpack(array) if where is None else torch.as_tensor(array, device="cuda")
            if "r" in mode:
                seen.append((tensor.clone(), model.copy()))
            if mode == "w":
                tensor.fill_(number), model.fill(number)
            if mode == "rw":
                tensor += number
                model += number
    torch.cuda.synchronize()
    assert all(numpy.array_equal(tensor.cpu().numpy(), expected) for tensor, expected in seen)


def test_no_access_waits_for_an_unrelated_stream(torch):
    variable, busy = vrampool.persistent("free", lambda: numpy.zeros(8)), torch.cuda.Stream()
    for seconds in (0, 3):
        stall(torch, busy, seconds)
        with torch.cuda.stream(torch.cuda.Stream()), variable.on_device("rw", library="torch") as tensor:
            tensor += 1
        with variable.on_host("rw") as array:
            array += 1
    assert (busy.query(), array[0]) == (False, 4)


def test_clearing_beside_an_endless_stream_neither_waits_nor_grows(cupy):
    variable = vrampool.persistent("cleared", lambda: numpy.ones(32 * MIB, "uint8"))

    def use_and_clear(count):
        for _ in range(count):
            with variable.on_device("rw", library="cupy") as array:
                array += 1
                assert array[-1].item() == 2
            del array
            variable.clear()

    use_and_clear(1)
    with endless_stream():
        use_and_clear(20)
        assert vrampool.stats().peak_reserved <= 100 * MIB
        assert cupy.empty(256 * MIB, "uint8").size == 256 * MIB


def test_many_names_share_few_streams(cupy, monkeypatch):
    made, create_stream = [], _core.create_stream
    monkeypatch.setattr(_core, "create_stream", lambda device: made.append(device) or create_stream(device))
    for number in range(5000):
        variable = vrampool.persistent(f"name{number}", lambda: numpy.ones(8))
        with variable.on_device("r", library="cupy") as array:
            assert array.size == 8
        variable.clear()
    assert len(made) <= 64
