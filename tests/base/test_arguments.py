"""Sizes, kinds, devices and streams, good and bad."""

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import GIB, Stream

import vrampool
from vrampool._base.arguments import to_bytes


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [
        (numpy.int64(7), 7),
        ("512", 512),
        (" 20 GiB ", 20 * GIB),
        ("1.5g", 3 * GIB // 2),
        ("2k", 2048),
        ("3MiB", 3 << 20),
        ("1kB", 1000),
        ("2GB", 2 * 10**9),
        ("90%", 72 * GIB),
        (f"{1 / 300}GiB", GIB // 300),
        ("0." + "9" * 50 + "k", 1023),
        ("0" * 50 + "7", 7),
        ("100." + "0" * 50 + "%", 80 * GIB),
        (str(2**63 - 1), 2**63 - 1),
    ],
)
def test_a_size_is_read(pool, size, nbytes):
    pool.limit = size
    assert pool.limit == nbytes


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        (-1, "negative"),
        ("-1GiB", "negative"),
        (1.5, "not the float"),
        (True, "not the bool"),
        (b"1", "not the bytes"),
        (2**64, "larger than any address space"),
        pytest.param(10**5000, "larger than any address space", id="huge"),
        ("99999999999TiB", "larger than any address space"),
        (str(2**63), "larger than any address space"),
        (str(2**128 + 1), "larger than any address space"),
        pytest.param([10**5000], "not the list", id="huge in a list"),
        ("20GiBs", "the units are"),
        ("1e9", "the units are"),
        ("1,024", "the units are"),
        ("\ud800", "write a number"),
        ("", "write a number"),
        ("0.9", "a fraction needs a unit"),
        ("101%", "over 100%"),
        ("100." + "0" * 50 + "1%", "over 100%"),
    ],
)
def test_a_bad_size_is_refused_by_its_cause(pool, size, cause):
    for call in (pool.allocate, pool.reserve, lambda limit: setattr(pool, "limit", limit)):
        with pytest.raises(vrampool.Error, match=cause):
            call(size)
    assert (pool.reserved, pool.limit) == (0, None)


@settings(derandomize=True, database=None, deadline=None)
@given(st.text() | st.from_regex(r"[0-9.]{1,22} ?[kmgtKMGTiB%]{0,3}", fullmatch=True))
def test_any_text_is_a_size_or_a_clear_error(text):
    try:
        outcome = to_bytes(text, GIB)
    except vrampool.Error as error:
        outcome = str(error)
    assert outcome >= 0 if isinstance(outcome, int) else "is not a size" in outcome


@pytest.mark.parametrize("size", [81 * GIB, 2**50, 2**63 - 1])
def test_an_absurd_size_is_out_of_memory(any_pool, size):
    for call in (any_pool.allocate, any_pool.reserve):
        with pytest.raises(vrampool.OutOfMemoryError):
            call(size * 100 if size < 2**50 else size)
    assert any_pool.stats().peak_reserved == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"kind": "gpu"}, "unknown kind 'gpu': choose from 'device'"),
        ({"kind": None}, "unknown kind"),
        ({"device": 2}, "no device 2"),
        ({"device": 2**40}, "no device"),
        ({"device": -1}, "negative"),
        ({"device": "cuda:0"}, "must be an integer"),
    ],
)
def test_an_unknown_kind_or_device_is_named(arguments, cause):
    with pytest.raises(vrampool.Error, match=cause):
        vrampool.pool(**arguments)


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf"), "30", True])
def test_a_bad_release_after_keeps_the_old_one(pool, seconds):
    pool.release_after = 30
    with pytest.raises(vrampool.Error, match="release_after"):
        pool.release_after = seconds
    assert pool.release_after == 30


@pytest.mark.parametrize("stream", [-1, 1.0, "default", object(), True])
def test_a_bad_stream_is_refused(pool, stream):
    with pytest.raises(vrampool.Error, match="stream"):
        pool.allocate(1, stream)
    assert pool.in_use == 0


@pytest.mark.parametrize("answer", [None, 5, (0,)])
def test_a_malformed_stream_protocol_is_refused(pool, answer):
    stream = type("Core", (), {"__cuda_stream__": lambda self: answer})()
    with pytest.raises(vrampool.Error, match=r"must give \(version, handle\)"):
        pool.allocate(1, stream)
    assert pool.in_use == 0


def test_every_spelling_of_a_stream_is_the_same_stream(pool):
    own = Stream(held=True)
    like_torch = type("Torch", (), {"cuda_stream": own.ptr})()
    by_protocol = type("Core", (), {"__cuda_stream__": lambda self: (0, own.ptr)})()
    addresses = set()
    for stream in (own, own.ptr, like_torch, by_protocol):
        with pool.allocate("8MiB", stream) as buffer:
            own.fill(buffer, 1)
            addresses.add(buffer.ptr)
    assert len(addresses) == 1
