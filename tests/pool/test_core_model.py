"""The model in cpp/model, on the core as it is, under faults, and with a safety check taken out."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.building import TESTS, output_of

CORE = TESTS.parent / "core"
COMPILER = os.environ.get("CXX", "c++")
POOL_FOLDERS = ["base", "driver", "driver/simulated", "space", "order", "supply", "observe", "pool", "sleep"]
SOURCES = [
    TESTS / "cpp/model/main.cpp",
    *(source for folder in POOL_FOLDERS for source in (CORE / folder).glob("*.cpp")),
]
SEEDS = 40
# By the model's own rules, pages of up to 8 and 20 MiB stand for those of up to 32 and 64 MiB.
EVERY_PAGE = {
    *(f"a page of {size} MiB" for size in range(4, 24, 4)),
    *(
        f"a {page} page remade for a {block} block"
        for page in ("large", "huge")
        for block in ("small", "medium")
    ),
    "a huge page remade for a large block",
}

# The file, the check, what takes its place, and how the model then complains.
SAFETY_CHECKS = {
    "a recorded stream delays reuse": (
        "freeing.cpp",
        "  add_user(block, stream, seen);\n  note",
        "  note",
        "in no order",
    ),
    "a recorded stream has to finish": (
        "uses.cpp",
        "driver_.has_finished(*markers.front().event)",
        "true",
        "in no order",
    ),
    "a stream waits for the streams that it skips": (
        "reclaimer.cpp",
        "setting_.driver.wait_on_stream(stream, *event)",
        "(void)event",
        "in no order",
    ),
    "a fence has to finish": ("fences.cpp", "driver_.has_finished(event)", "event != 0", "in no order"),
    "a stream waits for what it takes over": (
        "reclaimer.cpp",
        "setting_.driver.wait_on_stream(stream, event)",
        "(void)event",
        "in no order",
    ),
    "a vouched free has to finish": (
        "lanes.cpp",
        "driver_.has_finished(*one.last_free)",
        "true",
        "in no order",
    ),
    "a graph keeps its memory": ("lanes.cpp", "capture->graph_is_gone", "capture != nullptr", "handed out"),
    "no fence during a capture": (
        "captures.cpp",
        "return !open_.empty() ||",
        "return false; return",
        "invalid",
    ),
    "a block returns to its own stream": (
        "reclaimer.cpp",
        "if (uses.bytes() == 0) return;",
        "return;",
        "without bound",
    ),
    "no page twice in a block": ("aliases.cpp", "one.end() > next.start", "one.end() == next.size", "twice"),
    "a sleep waits for work": ("moves.cpp", "!move.pool->await_work(*move.region, deadline)", "false", ""),
    "a wake restores the bytes": ("moves.cpp", "if (batch.backup)\n", "if (false)\n", "bytes changed"),
    "aliases forget a page that goes": ("page_supply.cpp", "aliases_.forget(pages);", "", "books differ"),
}


def compiled(source, folder):
    target = folder / f"{source.stem}.o"
    includes = [f"-I{CORE}", f"-I{TESTS.parent}/src/vrampool/include"]
    output_of(COMPILER, "-std=c++20", "-O1", *includes, "-c", source, "-o", target)
    return target


def linked(objects, folder):
    output_of(COMPILER, *objects.values(), "-pthread", "-o", folder / "model")
    return folder / "model"


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objects")
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return dict(threads.map(lambda source: (source.name, compiled(source, folder)), SOURCES))


def test_random_programs_agree_with_the_model(objects, tmp_path):
    verdict, *sights = output_of(linked(objects, tmp_path), "sound", SEEDS).splitlines()
    assert verdict.startswith("passed")
    assert set(sights) == EVERY_PAGE


def test_nothing_waits_for_an_endless_stream_or_grows_beside_it(objects, tmp_path):
    assert output_of(linked(objects, tmp_path), "endless", 10).startswith("passed")


@pytest.mark.parametrize("fault", ["driver_error", "driver_shortage", "host_shortage"])
def test_any_call_may_fail_once_or_for_good(objects, tmp_path, fault):
    verdict, *sights = output_of(linked(objects, tmp_path), fault, 4).splitlines()
    assert int(verdict.removeprefix("passed, with ").split()[0]) > 400
    assert set(sights) == EVERY_PAGE


def test_sleep_spill_and_overflow_lose_no_byte_whichever_call_fails(objects, tmp_path):
    model = linked(objects, tmp_path)
    assert set(output_of(model, "sleep", 10).splitlines()[1:]) == {
        "a block came back",
        "a block was freed off the card",
        "a block woke as zeros",
        "a sleep met work",
        "a wake had no room",
        "the pool overflowed",
    }
    verdict = output_of(model, "sleep_with_faults", 2).splitlines()[0]
    assert int(verdict.removeprefix("passed, with ").split()[0]) > 100


@pytest.mark.parametrize("check", SAFETY_CHECKS)
def test_the_model_notices_a_missing_check(objects, tmp_path, check):
    name, original, stand_in, complaint = SAFETY_CHECKS[check]
    text = next(CORE.rglob(name)).read_text()
    assert text.count(original) == 1
    (tmp_path / name).write_text(text.replace(original, stand_in))
    model = linked(objects | {name: compiled(tmp_path / name, tmp_path)}, tmp_path)
    case = "endless" if complaint == "without bound" else "sleep" if name == "moves.cpp" else "sound"
    result = subprocess.run([model, case, str(10 * SEEDS)], capture_output=True, text=True, timeout=200)
    assert result.returncode == 1
    assert complaint in result.stdout
