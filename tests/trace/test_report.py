"""`vrampool report`: the file that it writes, and that page in a browser."""

import json
import random
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support.traces import MIB, RECORDED, RMM_LOG, SNAPSHOT, command, error_line, save

from vrampool._trace.report import MOST_POOLS, write_report


@pytest.fixture
def report(tmp_path):
    def write(trace):
        path = tmp_path / "report.html"
        write_report(save(tmp_path, trace) if isinstance(trace, str) else trace, path)
        return path

    return write


def charts(path):
    return json.loads(re.search(r'<script id="charts".*?>(.*?)</script>', path.read_text())[1])


def live_bytes(chart):
    return [sum(point) for point in zip(*(library["live"] for library in chart["libraries"]), strict=True)]


@pytest.mark.parametrize(
    ("trace", "peak", "label"),
    [(RMM_LOG, 96_296_159, "reserved (simulated)"), (SNAPSHOT, 712_748_568, "reserved")],
)
def test_other_tools_traces_keep_their_peaks_under_a_reserved_line(tmp_path, trace, peak, label):
    path = tmp_path / "report.html"
    result = command("report", trace, "-o", path, VRAMPOOL_BACKEND="cuda", CUDA_VISIBLE_DEVICES="")
    assert result.stderr.endswith(f"wrote {path}\n")
    (chart,) = charts(path)
    assert max(live_bytes(chart)) == peak
    assert chart["reservedLabel"] == label
    assert all(live <= reserved for live, reserved in zip(live_bytes(chart), chart["reserved"], strict=True))


def test_a_long_trace_of_many_libraries_is_thinned_but_keeps_its_peak(report):
    generator = random.Random(1)
    rows, blocks, live, peak = [f"0,reserved,,{2**45},"], [], 0, 0
    for number in range(1, 100_000):
        if len(blocks) > generator.randrange(200, 600):
            pointer, size = blocks.pop(generator.randrange(len(blocks)))
            rows.append(f"{number**2 / 1e6:f},free,{pointer},,")
            live -= size
        else:
            blocks.append((number, size := generator.randrange(1, 2**33)))
            rows.append(f"{number**2 / 1e6:f},allocate,{number},{size},library {generator.randrange(30)}")
            peak = max(peak, live := live + size)
    path = report("Time,Action,Pointer,Size,Library\n" + "\n".join(rows) + "\n")
    (chart,) = charts(path)
    assert len(chart["events"]) <= 20_000
    assert live_bytes(chart)[chart["peak"]] == peak
    assert live_bytes(chart)[-1] == live
    assert chart["libraries"][-1]["name"] == "23 other libraries"
    assert path.stat().st_size < 5_000_000


def test_sizes_are_binned_up_to_each_power_of_two(report):
    rows = "".join(f"allocate,{size},{size}\n" for size in (511, 512, 513, 4096))
    (chart,) = charts(report("Action,Pointer,Size\n" + rows))
    assert chart["bounds"] == [512, 1024, 2048, 4096]
    assert chart["libraries"][0]["counts"] == [2, 1, 0, 1]


def test_only_the_fullest_pools_are_drawn(report):
    rows = "".join(f"reserved,,99,{n}\nallocate,0x10,{n + 1},{n}\n" for n in range(MOST_POOLS + 2))
    path = report("Action,Pointer,Size,Device\n" + rows)
    assert [max(live_bytes(chart)) for chart in charts(path)] == list(range(3, MOST_POOLS + 3))
    assert "leaves out the 2 pools with the lowest peaks" in path.read_text()


def test_a_trace_that_no_device_can_serve_is_drawn_without_a_reserved_line(report):
    path = report(f"Action,Pointer,Size\nallocate,0x10,{2**60}\n")
    assert charts(path)[0]["reserved"] is None
    assert "a simulated replay failed at row 2" in path.read_text()


@pytest.mark.parametrize(
    ("content", "output", "message"),
    [
        ("Action,Pointer,Size\nallocate,0x10,lots\n", "report.html", "trace.csv, row 2: Size 'lots'"),
        ("Action,Pointer,Size\n", "absent/report.html", "can't be written: No such file"),
        ("Action,Pointer,Size\n", "trace.csv", "is the trace itself"),
    ],
)
def test_a_failure_is_one_line_and_writes_nothing(tmp_path, content, output, message):
    trace = save(tmp_path, content)
    assert message in error_line(command("report", trace, "-o", tmp_path / output))
    assert list(tmp_path.iterdir()) == [trace]
    assert trace.read_text() == content


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        pytest.skip("no Chromium on PATH; install your system's chromium package")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, report):
    """Opens a trace's report, and checks that the page fetches nothing and logs no error."""
    page = browser.new_page(offline=True)
    faults = []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))

    def open_report(trace):
        page.goto(report(trace).as_uri())
        page.wait_for_selector("body.drawn")
        return page

    yield open_report
    page.close()
    assert faults == []


def table(section, selector):
    rows = section.locator(f"{selector} tbody tr").all_inner_texts()
    return [" ".join(row.split()) for row in rows]


def test_the_timeline_shows_64_96_32_by_owner(show):
    page = show(RECORDED)
    pools = ["Device 0", "Device 1", "Pinned memory", "Managed memory on device 1"]
    assert page.locator("h2").all_inner_texts() == pools
    section = page.locator(".pool").first
    drawn = section.locator(".timeline").evaluate("chart => chart.data.map(({name, x, y}) => [name, x, y])")
    # Of several points at one time, the last is what the chart holds from then on.
    states = {name: list(dict(zip(x, y, strict=True)).values())[:-1] for name, x, y in drawn}
    assert states == {
        "torch": [0, 64, 64, 0, 0],
        "cupy": [0, 0, 32, 32, 32],
        "reserved": [0, 64, 100, 100, 36],
    }
    expect(section.locator(".timeline .annotation")).to_have_text("peak 96.00 MiB")
    assert table(section, ".at-peak .by-library") == ["torch 1 64.00 MiB 66.7%", "cupy 1 32.00 MiB 33.3%"]
    assert table(section, ".at-peak .by-line")[0] == "torch train, v2.py:3 (step) 1 64.00 MiB 66.7%"
    assert table(section, ".never-freed .by-line") == ["cupy filter.py:7 (blur) 1 32.00 MiB 100.0%"]
    expect(section.locator(".spread .bars")).to_have_count(2)


def test_the_timeline_answers_hover_and_zoom(show):
    page = show(RECORDED)
    page.locator(".axis").first.select_option("events")
    chart = page.locator(".timeline").first
    expect(chart.locator(".xtitle")).to_have_text("allocations and frees")
    box = chart.locator(".nsewdrag").bounding_box()
    middle = box["y"] + box["height"] / 2
    page.mouse.move(box["x"] + box["width"] * 0.65, middle)
    expect(page.locator(".readout").first).to_contain_text("cupy: 32.000 MiB")
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.9, middle, steps=5)
    page.mouse.up()
    page.wait_for_function("() => !document.querySelector('.timeline').layout.xaxis.autorange")
    assert chart.evaluate("chart => chart.layout.xaxis.range") == pytest.approx([2.0, 2.8], abs=0.1)


@pytest.mark.parametrize(
    ("zoom", "share", "torch"),
    [([0, 1e5], 0.01, 64), ([0, 1e5], 0.89, 64), ([0, 1e5], 0.91, 0), ([8e4, 8.9e4], 0.9, 64)],
)
def test_hover_shows_the_state_at_the_cursor_however_near_the_next_change_is(show, zoom, share, torch):
    page = show(RECORDED)  # PyTorch frees at 90,000 s
    chart, readout = page.locator(".timeline").first, page.locator(".readout").first
    chart.evaluate("async (chart, zoom) => { await Plotly.relayout(chart, {'xaxis.range': zoom}) }", zoom)
    box = chart.locator(".nsewdrag").bounding_box()
    x = box["x"] + box["width"] * share
    page.mouse.move(x, box["y"] + box["height"] / 2)
    expect(readout).to_contain_text(f"torch: {torch}.000 MiB")
    expect(readout).to_contain_text("reserved: 100.000 MiB")
    assert readout.bounding_box()["x"] == pytest.approx(x, abs=1)
    page.mouse.move(0, 0)
    expect(readout).to_be_hidden()


def test_names_and_lines_stay_text(show, tmp_path):
    library, line = "<b>&amp; %{x} {{1}}</b>", "</script><i>a.py:1 (<module>) <!--"
    trace = tmp_path / "<u>.csv"
    trace.write_text(f"Action,Pointer,Size,Library,Line\nallocate,0x10,{MIB},{library},{line}\n")
    page = show(trace)
    expect(page.locator("h1")).to_have_text("<u>.csv")
    expect(page.locator(".at-peak .by-line .name")).to_have_text(f"{library} {line}")
    for chart in (".timeline", ".spread"):
        expect(page.locator(f"{chart} .legendtext").first).to_have_text(library)
    page.locator(".timeline .nsewdrag").hover(force=True)
    expect(page.locator(".readout")).to_contain_text(library)
    expect(page.locator("b, i, u")).to_have_count(0)


def test_the_page_says_what_was_skipped_even_if_nothing_is_left(show):
    caveats = show("Action,Pointer,Size\nfree,0x10,8\n").locator(".caveats li").all_inner_texts()
    assert caveats == [
        "Has no allocations",
        "Skipped 1 row: frees of blocks allocated before the trace starts",
    ]
