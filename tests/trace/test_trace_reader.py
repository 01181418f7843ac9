import gzip
import zlib

import pytest
from support.traces import MIB, RECORDED, RMM_LOG, save

from vrampool._trace.formats import source
from vrampool._trace.model import Skipped, TraceError
from vrampool._trace.read import read_trace

HEADER = "Thread,Time,Action,Pointer,Size,Stream,Library\n"
CLEAN = HEADER + (
    "1,00:00:00.1,allocate,0xa000,4096,0x0,torch\n"
    "1,00:00:00.2,allocate,0xb000,1234567,0x2b7b,cupy\n"
    "1,00:00:00.3,free,0xa000,4096,0x0,torch\n"
    "1,00:00:00.4,allocate,0xa000,512,0x0,torch\n"
)
SHORT_HEADER = "Action,Pointer,Size\n"


@pytest.fixture
def load(tmp_path):
    return lambda content: read_trace(save(tmp_path, content))


def each_row(change):
    return "".join(",".join(change(line.split(","))) + "\n" for line in CLEAN.splitlines())


DIALECTS = {
    "clean": CLEAN,
    "gzip under a plain name": gzip.compress(CLEAN.encode()),
    "gzip in two members": gzip.compress(CLEAN[:70].encode()) + gzip.compress(CLEAN[70:].encode()),
    "gzip that splits a byte-order mark": gzip.compress(b"\xff")
    + gzip.compress(b"\xfe" + CLEAN.encode("utf-16-le")),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "byte-order mark": each_row(lambda fields: fields[1:]).encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 that ends in half a character": (CLEAN.rstrip() + ",\n").encode("utf-16")[:-1],
    "Latin-1 title": ("Mémoire\n" + CLEAN).encode("latin-1"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "upper case": each_row(lambda fields: [*map(str.upper, fields[:-1]), fields[-1]]),
    "column order": each_row(reversed),
    "further column with a comma in its name": each_row(lambda fields: ['"a, b"', *fields]),
    "spaces": each_row(lambda fields: [f" {field} " for field in fields]),
    "quotes": each_row(lambda fields: [f'"{field}"' for field in fields]),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "blank rows": CLEAN.replace("\n", "\n\n,,,,,,\n  \n"),
    "title": 'Allocations of "run 7, Tuesday\n\nsep=,\n' + CLEAN,
    "title that lists columns": "Columns: Time, Action, Pointer, Size\n\nRun 7\n" + CLEAN,
    "tabs, trimmed before a blank Line": CLEAN.replace("Library", "Library,Line").replace(",", "\t"),
    "no final line end": CLEAN.rstrip(),
    "sizes from a data frame": CLEAN.replace("4096", "4096.0"),
    "streams from a data frame": CLEAN.replace(",0x0,", ",0.0,"),
    "line break in a quoted field": CLEAN.replace("cupy", '"cupy\n\n"'),
    "line break in the first field": each_row(reversed).replace("cupy", '"cupy\n"'),
    "grouped digits": CLEAN.replace("1234567", '"1,234,567"').replace("4096", "4 096"),
    "no size at a free": CLEAN.replace("free,0xa000,4096", "free,0xa000,"),
    "size 0 at a free": CLEAN.replace("free,0xa000,4096", "free,0xa000,0"),
    "pointer spelt two ways": CLEAN.replace("free,0xa000", "free,0X0000A000"),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_gives_the_same_trace(load, dialect):
    trace = load(DIALECTS[dialect])
    assert list(trace.choose().events) == [0, 1, ~0, 2]
    assert list(trace.choose().sizes) == [4096, 1234567, 512]
    assert list(trace.choose().streams) == [0, 0x2B7B, 0]
    assert list(trace.choose().libraries) == ["torch", "cupy", "torch"]
    assert trace.choose().peak_live == 4096 + 1234567
    assert list(trace.choose().times) == pytest.approx([0, 0.1, 0.2, 0.3])
    assert not trace.skipped
    assert not trace.warnings


def test_rows_are_numbered_as_in_an_editor(load):
    assert list(load("Title\r\n\r\n" + CLEAN.replace("cupy\n", "cupy\n\n")).choose().rows) == [4, 5, 8]


def test_rows_that_straddle_chunks_stay_whole(load, monkeypatch):
    monkeypatch.setattr(source, "_CHUNK_BYTES", 7)
    trace = load(CLEAN.replace("\n", "\r\n").encode("utf-16"))
    assert list(zip(trace.choose().rows, trace.choose().sizes, strict=True)) == [
        (2, 4096),
        (3, 1234567),
        (5, 512),
    ]


def test_rmm_log_with_a_failed_allocation(load):
    trace = load(
        "Thread,Time,Action,Pointer,Size,Stream\n"
        "660,03:59:07.022349,allocate,0x7f0730000000,9437184,0\n"
        "660,03:59:10.557545,allocate failure,(nil),18446744073709551615,0\n"
        "660,03:59:10.6,free,0x7f0730000000,9437184,0x2b7b96d0\n"
    )
    assert list(trace.choose().events) == [0, ~0]
    assert trace.choose().peak_live == 9437184
    assert list(trace.choose().libraries) == ["trace"]
    assert trace.skipped == {Skipped.FAILED: 1}


@pytest.mark.parametrize(
    ("rows", "skipped"),
    [
        ("free,0x10,64\nfree,0x20,64\n", {Skipped.EARLIER: 2}),
        ("allocate,(nil),0\nallocate,0x0,0\nfree,(nil),0\nfree,0,64\n", {Skipped.EMPTY: 4}),
        ("allocate,0x10,0\nfree,0x10,0\n", {Skipped.EMPTY: 2}),
        ("allocate,0x0,64\n", {Skipped.FAILED: 1}),
    ],
)
def test_skipped_rows_are_counted(load, rows, skipped):
    trace = load(SHORT_HEADER + rows + "allocate,0x10,8\nfree,0x10,8\n")
    assert trace.skipped == skipped
    assert list(trace.choose().events) == [0, ~0]
    assert trace.choose().peak_live == 8


@pytest.mark.parametrize("cut", range(len(",torch\n"), len(CLEAN.splitlines()[-1]) + 1))
def test_a_last_row_that_lacks_a_field_is_dropped_with_a_warning(load, cut):
    trace = load(CLEAN[:-cut])
    assert list(trace.choose().events) == [0, 1, ~0]
    (warning,) = trace.warnings
    assert "dropped the last row, 5" in warning


def test_a_last_size_that_may_be_cut_is_kept_with_a_warning(load):
    trace = load(SHORT_HEADER + "allocate,0x10,40")
    assert trace.choose().peak_live == 40
    assert trace.warnings == ["row 2 has no line end, so its Size may be cut short"]


@pytest.mark.parametrize(
    ("column", "earlier", "last"),
    [
        ("Library", "cupy", "c"),
        ("Library", "cupy", ""),
        ("Stream", "0x1a0", "0x1"),
        ("Line", "a.py:1 (f)", "a.py:2"),
        ("Line", "a.py:1 (f)", "a.py:2 (g"),
    ],
)
def test_a_last_field_that_may_be_cut_is_kept_with_a_warning(load, column, earlier, last):
    trace = load(f"Action,Pointer,Size,{column}\nallocate,0x10,8,{earlier}\nallocate,0x20,4096,{last}")
    assert trace.choose().peak_live == 4104
    assert trace.warnings == [f"row 3 has no line end, so its {column} may be cut short"]


def test_a_last_row_that_lacks_its_line_may_be_cut_in_the_field_before(load):
    trace = load("Action,Pointer,Size,Line\nallocate,0x10,40")
    assert trace.warnings == ["row 2 has no line end, so its Size may be cut short"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Action,Pointer,Size,Stream\nallocate,0x10,8,0\nfree,0x10,8,0\nfree,0x10,8,0", "freed already"),
        ("Action,Size,Pointer\nallocate,8,0x10\nfree,8,0x10\nfree,8,0x10", "freed already"),
        (SHORT_HEADER + "allocate,0x10,8\nfree,0x10,8\nfree,0x10,8", "freed already"),
        (SHORT_HEADER + "allocate,0x10,8\nallocate,0x10,8", "still live"),
        (SHORT_HEADER + "allocate,0x10,4096\nfree,0x10,50", "frees 50 bytes"),
        ("Action,Size,Pointer\nallocate,4096,0x10\nfree,40,0x10", "frees 40 bytes"),
        (SHORT_HEADER + "alloc,0x10,8", "Action 'alloc'"),
        (SHORT_HEADER + "allocate,0x10,4,096", "this row has 4"),
    ],
)
def test_a_fault_that_no_cut_could_cause_is_refused_in_the_last_row_too(load, content, message):
    with pytest.raises(TraceError, match=message):
        load(content)


def test_a_last_pointer_that_is_cut_into_another_is_dropped(load):
    trace = load("Action,Size,Pointer\nallocate,8,0x10\nallocate,8,0x100\nfree,8,0x10\nfree,8,0x10")
    assert list(trace.choose().events) == [0, 1, ~0]
    assert "dropped the last row, 5" in trace.warnings[0]


@pytest.mark.parametrize(
    ("column", "rows"),
    [
        ("Line", 'allocate,0x20,8,"two\nli'),
        ("Line,Stream", 'allocate,0x20,8,"two\nlines"'),
        ("Device", "reserved,,0,12\nreserved,,0,1\nallocate,0x10,8,1\nallocate,0x10,8,1"),
        ("Kind", "allocate,0x10,8,\nallocate,0x10,8,"),
    ],
    ids=["in a name of two lines", "after one", "device 12 to 1", "kind to blank"],
)
def test_a_last_row_that_a_cut_spoils_is_dropped(load, column, rows):
    assert "dropped the last row" in load(f"Action,Pointer,Size,{column}\n{rows}").warnings[0]


def test_a_last_failure_that_is_cut_into_an_allocation_is_dropped(load):
    assert "dropped the last row, 3" in load("Pointer,Size,Action\n0x10,8,allocate\n,8,allocate").warnings[0]


def test_a_second_header_does_not_hide_the_rows_above_it(load):
    with pytest.raises(TraceError, match="row 6: Action 'Action'"):
        load(CLEAN + CLEAN)


def test_a_last_free_whose_size_is_cut_is_dropped(load):
    trace = load(SHORT_HEADER + "allocate,0x10,4096\nfree,0x10,40")
    assert list(trace.choose().events) == [0]
    assert "dropped the last row, 3" in trace.warnings[0]


def test_gzip_left_by_a_killed_writer_gives_its_whole_rows(load):
    packer = zlib.compressobj(wbits=31)
    trace = load(packer.compress(CLEAN[:-3].encode()) + packer.flush(zlib.Z_SYNC_FLUSH))
    assert list(trace.choose().events) == [0, 1, ~0]
    assert trace.warnings == ["the gzip data is cut short; dropped what follows row 4"]


def test_a_header_alone_is_an_empty_trace(load):
    trace = load(HEADER)
    assert trace.choose().peak_live == 0
    assert trace.warnings == ["has no allocations"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("alloc,0x20,8", "Action 'alloc' is not"),
        ("allocate,here,8", "Pointer 'here' is not"),
        ("allocate,1.4E+14,8", "Pointer '1.4E+14' is not"),
        ("allocate,-0x20,8", "Pointer '-0x20' is not"),
        ("allocate,,8", "Pointer '' is not"),
        ("reserved,,", "Size '' is not"),
        ("allocate,0x20,", "Size '' is not"),
        ("allocate,0x20,-8", "Size '-8' is not between"),
        (f"allocate,0x20,{2**64}", "is not between"),
        ("allocate,0x20,1.5", "Size '1.5' is not"),
        ("allocate,0x20,1.000", "Size '1.000' is not"),
        ("allocate,0x20,9.44E+06", "Size '9.44E+06' is not"),
        ("allocate,0x20", "the header has 3 fields, but this row has 2"),
        ("allocate,0x20,4,096", "the header has 3 fields, but this row has 4"),
        ('allocate,0x20,"8', "a quote is not closed"),
        ("allocate,0x10,8", "still live from row 2"),
        ("free,0x10,9", "frees 9 bytes at 0x10, but row 2 allocated 8"),
        pytest.param("x" * 70_000, "over the limit of 65,536 characters", id="long row"),
    ],
)
def test_a_broken_row_names_the_file_the_row_and_the_cause(load, tmp_path, row, cause):
    with pytest.raises(TraceError) as caught:
        load(f"{SHORT_HEADER}allocate,0x10,8\n{row}\nfree,0x10,8\n")
    assert str(caught.value).startswith(f"{tmp_path / 'trace.csv'}, row 3: ")
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (bytes(range(256)) * 9, "is not a CSV trace"),
        ("Title\nAction,Pointer,Bytes\n", "row 2: the header has no Size column"),
        ("Action,Pointer,Size,size\n", "row 1: the header has more than one Size column"),
        ("Action,Pointer,Size,Stream\nallocate,0x10,8,main\n", "row 2: Stream 'main' is not"),
        (SHORT_HEADER + "allocate,0x10,8\nfree,0x10,8\nfree,0x10,8\n", "row 4: .* row 3 freed already"),
        (SHORT_HEADER + 'free,0x10,"8\n' + "free,0x10,8\n" * 20_000, "row 2: a quote is not closed"),
        (b"PK\x03\x04" + CLEAN.encode(), "is packed with zip"),
        ("Action,Pointer,Size,Kind\nallocate,0x10,8,shared\n", "row 2: Kind 'shared' is not"),
        ("Action,Pointer,Size,Device\nallocate,0x10,8,256\n", "row 2: Device '256' is not"),
        (SHORT_HEADER + "".join(f"allocate,{n},{2**60}\n" for n in range(1, 20)), "row 6: more bytes are"),
        (gzip.compress(CLEAN.encode())[:20], "the gzip data is cut short, before any header"),
        (b"\x1f\x8b" + bytes(40), "the gzip data is damaged"),
        (gzip.compress(CLEAN.encode())[:-8] + bytes(8), "the gzip data is damaged"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "binary",
)
def test_a_broken_file_is_refused(load, content, message):
    with pytest.raises(TraceError, match=message):
        load(content)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_oversized_file_is_refused(load, monkeypatch, pack):
    monkeypatch.setattr(source, "MAX_UNPACKED_BYTES", 10_000)
    with pytest.raises(TraceError, match="over the limit of 10,000 bytes unpacked"):
        load(pack((HEADER + "\n" * 10_000).encode()))


@pytest.mark.parametrize(("name", "cause"), [("absent.csv", "No such file"), (".", "Is a directory")])
def test_an_unreadable_path_is_refused(tmp_path, name, cause):
    with pytest.raises(TraceError, match=f"can't be read: {cause}"):
        read_trace(tmp_path / name)


def test_an_endless_row_is_refused_without_unpacking_the_rest(load, monkeypatch):
    monkeypatch.setattr(source, "MAX_UNPACKED_BYTES", 4 * MIB)
    with pytest.raises(TraceError, match="row 1: is over the limit of 65,536 characters"):
        load(gzip.compress(b"x" * 8 * MIB))


def test_a_real_rmm_log_gives_the_peak_that_rmm_reported():
    trace = read_trace(RMM_LOG)
    assert trace.choose().peak_live == 96_296_159
    assert trace.skipped == {Skipped.FAILED: 1}


@pytest.mark.parametrize("change", [str, lambda text: text.replace('"train, v2', "train").replace(')"', ")")])
def test_our_own_format_gives_a_history_for_each_pool(load, change):
    trace = load(change(RECORDED))
    assert {str(history.pool): history.peak_live // MIB for history in trace.pools} == {
        "device 0": 96,
        "device 1": 8,
        "pinned memory": 128,
        "managed memory on device 1": 4,
    }
    assert (trace.skipped, trace.warnings) == ({}, [])
    first = trace.choose()
    assert list(first.events) == [0, 1, ~0]
    assert list(first.streams) == [0, None]
    assert first.lines[1] == "filter.py:7 (blur)"
    assert list(first.times) == [1, 2, 90_000]
    assert list(first.reserved.positions) == [0, 0, 1, 3]
    assert list(first.reserved.totals // MIB) == [0, 64, 100, 36]


@pytest.mark.parametrize(
    ("kind", "device", "chosen"),
    [
        (None, None, "device 0"),
        (None, 1, "device 1"),
        ("pinned", 1, "pinned memory"),
        ("managed", None, "managed memory on device 1"),
    ],
)
def test_a_pool_can_be_chosen(load, kind, device, chosen):
    assert str(load(RECORDED).choose(kind, device).pool) == chosen


def test_a_free_that_names_no_pool_goes_to_its_blocks(load):
    trace = load("Action,Pointer,Size,Device,Kind\nallocate,0x10,8,1,managed\nfree,0x10,,,\n")
    assert [list(history.events) for history in trace.pools] == [[0, ~0]]
    assert not trace.skipped


SHARED_ADDRESS = "Action,Pointer,Size,Device,Kind\nallocate,0x10,8,1,managed\nallocate,0x10,9,2,device\n"


@pytest.mark.parametrize(
    ("frees", "events"),
    [
        ("free,0x10,,1,\n", [[0], [0, ~0]]),
        ("free,0x10,,,managed\n", [[0], [0, ~0]]),
        ("free,0x10,,2,device\nfree,0x10,,,\n", [[0, ~0], [0, ~0]]),
        ("free,0x10,,3,\n", [[0], [0]]),
    ],
)
def test_a_free_goes_to_the_live_block_that_matches_what_it_names(load, frees, events):
    assert [list(history.events) for history in load(SHARED_ADDRESS + frees).pools] == events


@pytest.mark.parametrize(
    ("frees", "message"),
    [
        ("free,0x10,,,\n", "row 4: frees 0x10, which is live in managed memory on device 1 and in device 2"),
        ("free,0x10,,1,\n" * 2, "row 5: frees 0x10, which row 4 freed already"),
    ],
)
def test_a_free_that_matches_two_blocks_or_a_freed_one_is_refused(load, frees, message):
    with pytest.raises(TraceError, match=message):
        load(SHARED_ADDRESS + frees)


def test_a_line_break_in_a_name_may_straddle_chunks(load, monkeypatch):
    monkeypatch.setattr(source, "_CHUNK_BYTES", 7)
    history = load(CLEAN.replace("cupy", '"my\r\nkernel"')).choose()
    assert list(history.libraries) == ["torch", "my kernel", "torch"]
    assert list(history.rows) == [2, 3, 6]


def test_a_stray_quote_does_not_swallow_the_next_row(load):
    with pytest.raises(TraceError, match="row 2: a quote is not closed"):
        load('Action,Pointer,Size,Line\nallocate,0x10,8,"a.py\nallocate,0x20,8,b.py"\n')


def test_two_devices_may_use_one_address(load):
    trace = load("Action,Pointer,Size,Device\nallocate,0x10,8,0\nallocate,0x10,9,cuda:1\nfree,0x10,8,0\n")
    assert [list(history.events) for history in trace.pools] == [[0, ~0], [0]]


@pytest.mark.parametrize(("column", "last"), [("Line", '"a, b.py:2 (g)'), ("Kind", "dev"), ("Stream", "0x")])
def test_a_last_row_whose_last_field_is_unreadable_is_dropped(load, column, last):
    trace = load(f"Action,Pointer,Size,{column}\nallocate,0x10,8,\nallocate,0x20,8,{last}")
    assert list(trace.choose().events) == [0]
    assert "dropped the last row, 3" in trace.warnings[0]


@pytest.mark.parametrize(
    ("clock", "seconds"),
    [
        (["23:59:59.500000", "00:00:00.250000", "00:00:01.000000"], [0, 0.75, 1.5]),
        (["00:00:00.000000", "20:00:00.000000", "100:00:00.000000"], [0, 72_000, 360_000]),
        (["00:00:01.000000", "00:00:03.000000", "00:00:02.999000"], [0, 2, 2]),
        (["10:00:00:000000", "10:00:00:500000", "10:00:01:000000"], [0, 0.5, 1]),
        (["1,5", "2", "2.25"], [0, 0.5, 0.75]),
        (["00:00:01.000000", "teatime", "00:00:02.000000"], [0, 0, 0]),
    ],
    ids=["midnight", "days", "racing threads", "early RMM", "seconds", "unreadable"],
)
def test_times_count_from_the_first_row(load, clock, seconds):
    rows = "".join(f"{time};allocate;{pointer};8\n" for pointer, time in enumerate(clock, 1))
    assert list(load("Time;Action;Pointer;Size\n" + rows).choose().times) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("row", "request_"),
    [
        ("allocate failure,(nil),2048", "for 2.00 KiB"),
        ("allocate failure,,2048.0", "for 2.00 KiB"),
        ("allocate,0x0,2048", "for 2.00 KiB"),
        *((f"allocate failure,0,{size}", "of an absurd or unreadable size") for size in (2**64, -1, "", "?")),
    ],
)
def test_the_last_failed_request_is_named_with_what_was_live(load, row, request_):
    before = "allocate failure,0,8\nallocate,0x10,4096\nallocate,0x20,8\nfree,0x20,\nfree,0x30,8\n"
    assert load(f"{SHORT_HEADER}{before}{row}\nfree,0x10,\n").warnings == [
        f"row 7: a request {request_} failed with 4.00 KiB live, "
        "so the program may need more than these figures"
    ]


def test_a_failure_in_a_pool_with_no_allocations_names_the_pool(load):
    (warning,) = load("Action,Pointer,Size,Device\nallocate,0x10,8,0\nallocate failure,0,2048,1\n").warnings
    assert "failed with 0 B live in device 1," in warning


def test_a_cut_in_the_first_character_after_a_quoted_line_break_drops_only_that_row(load):
    text = 'Action,Pointer,Size,Library\nallocate,0x10,8,a\nallocate,0x20,8,"two\n\xe9'
    trace = load(text.encode()[:-1])
    assert trace.choose().peak_live == 8
    assert trace.warnings[0].startswith("dropped the last row, 3")
