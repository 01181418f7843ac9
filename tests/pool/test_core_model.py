"""The model in cpp/model, on the core as it is, under faults, and with a safety check taken out."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.building import TESTS, output_of

CORE = TESTS.parent / "core"
COMPILER = os.environ.get("CXX", "c++")
# Each is compiled as one file. The largest come first.
UNITS = [
    ["pool"],
    ["mover", "mover/policies"],
    ["supply", "space"],
    ["driver", "driver/simulated", "base"],
    ["order", "observe"],
]
SEEDS = 40
# By the model's own rules, pages of up to 20 MiB stand for those of up to 64 MiB.
EVERY_PAGE = {
    *(f"a page of {size} MiB" for size in range(4, 24, 4)),
    *(f"a large page remade for a {block} block" for block in ("small", "medium")),
}

# The file, the check, what takes its place, and how the model then complains. All are built in, and a
# variable says which one is out.
SAFETY_CHECKS = {
    "a recorded stream delays reuse": (
        "freeing.cpp",
        "  add_user(block, stream, seen);\n  note",
        "if (!{out}) {check}",
        "in no order",
    ),
    "a recorded stream has to finish": (
        "uses.cpp",
        "driver_.has_finished(*markers.front().event)",
        "({out} || {check})",
        "in no order",
    ),
    "a stream waits for the streams that it skips": (
        "reclaimer.cpp",
        "setting_.driver.wait_on_stream(stream, *event)",
        "({out} ? void() : {check})",
        "in no order",
    ),
    "a fence has to finish": (
        "fences.cpp",
        "driver_.has_finished(event)",
        "({out} || {check})",
        "in no order",
    ),
    "a stream waits for what it takes over": (
        "reclaimer.cpp",
        "setting_.driver.wait_on_stream(stream, event)",
        "({out} ? void() : {check})",
        "in no order",
    ),
    "a vouched free has to finish": (
        "lanes.cpp",
        "driver_.has_finished(*one.last_free)",
        "({out} || {check})",
        "in no order",
    ),
    "a graph keeps its memory": ("lanes.cpp", "capture->graph_is_gone", "({out} || {check})", "handed out"),
    "no fence during a capture": (
        "captures.cpp",
        "  std::erase_if(open_, [&](const std::shared_ptr<Capture>& capture) {\n",
        "{check} if ({out}) return true;",
        "invalid",
    ),
    "a block returns to its own stream": (
        "reclaimer.cpp",
        "if (uses.bytes() == 0) return;",
        "if ({out}) return; {check}",
        "without bound",
    ),
    "no page twice in a block": ("aliases.cpp", "one.end() > next.start", "(!{out} && {check})", "twice"),
    "a move waits for work": ("standstill.cpp", "fences.finished() > 0", "({out} || {check})", ""),
    "a block comes back with its bytes": (
        "moves.cpp",
        "change.store != nullptr",
        "(!{out} && {check})",
        "bytes changed",
    ),
    "a new block gets memory": (
        "pool.cpp",
        "admit(lock, heap, block, request);",
        "if (!{out}) {check}",
        "refused",
    ),
    "a discarded block becomes zeros": (
        "mover.cpp",
        "  fill_with_zeros(discarded);",
        "if (!{out}) {check}",
        "bytes changed",
    ),
    "a lent block stays": (
        "mover.cpp",
        "held.push_back({pool, block});",
        "if (!{out}) {check}",
        "",
    ),
    "aliases forget a page that goes": (
        "page_supply.cpp",
        "aliases_.forget(pages);",
        "if (!{out}) {check}",
        "books differ",
    ),
}
IS_OUT = """
#include <cstdlib>
static bool is_out(int check) {
  static const char* const chosen = std::getenv("CHECK_TAKEN_OUT");
  return chosen && std::atoi(chosen) == check;
}
"""


def with_switches(source):
    text = source.read_text()
    for number, (name, check, switched, _) in enumerate(SAFETY_CHECKS.values()):
        if name == source.name:
            assert text.count(check) == 1, check
            text = text.replace(check, switched.format(out=f"is_out({number})", check=check))
    return f'#line 1 "{source}"\n{text}'


def compiled(source, folder):
    target = folder / f"{source.stem}.o"
    includes = [f"-I{CORE}", f"-I{TESTS.parent}/src/vrampool/include"]
    output_of(COMPILER, "-std=c++20", "-O1", *includes, "-c", source, "-o", target)
    return target


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, sources = tmp_path_factory.mktemp("model"), [TESTS / "cpp/model/main.cpp"]
    for unit in UNITS:
        files = sorted(file for name in unit for file in (CORE / name).glob("*.cpp"))
        sources.append(folder / f"{unit[0]}.cpp")
        sources[-1].write_text(IS_OUT + "".join(map(with_switches, files)))
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        objects = list(threads.map(lambda source: compiled(source, folder), sources))
    output_of(COMPILER, *objects, "-pthread", "-o", folder / "model")
    return folder / "model"


def test_random_programs_agree_with_the_model(model):
    verdict, *sights = output_of(model, "sound", SEEDS).splitlines()
    assert verdict.startswith("passed")
    assert set(sights) == EVERY_PAGE


def test_nothing_waits_for_an_endless_stream_or_grows_beside_it(model):
    assert output_of(model, "endless", 10).startswith("passed")


@pytest.mark.parametrize("fault", ["driver_error", "driver_shortage", "host_shortage"])
def test_any_call_may_fail_once_or_for_good(model, fault):
    verdict, *sights = output_of(model, fault, 4).splitlines()
    assert int(verdict.removeprefix("passed, with ").split()[0]) > 400
    assert set(sights) == EVERY_PAGE


def test_moves_lose_no_byte_and_wait_for_no_endless_stream(model):
    assert set(output_of(model, "moves", SEEDS).splitlines()[1:]) == {
        "a block came back",
        "a block came back as zeros",
        "a block made way",
        "a block spilled",
        "a block was freed off the card",
        "a block was used where it lay",
        "a graph brought its memory back",
        "a hidden pointer led off the card",
        "a sleep met work",
        "a wake had no room",
        "the pool overflowed",
    }


def test_a_move_loses_no_byte_whichever_call_fails(model):
    verdict = output_of(model, "moves_with_faults", 3).splitlines()[0]
    assert int(verdict.removeprefix("passed, with ").split()[0]) > 1000


@pytest.mark.parametrize("check", SAFETY_CHECKS)
def test_the_model_notices_a_missing_check(model, check):
    name, *_, complaint = SAFETY_CHECKS[check]
    case = (
        "endless"
        if complaint == "without bound"
        else "moves"
        if name == "pool.cpp" or (CORE / "mover" / name).exists()
        else "sound"
    )
    variables = os.environ | {"CHECK_TAKEN_OUT": str(list(SAFETY_CHECKS).index(check))}
    command = [model, case, str(10 * SEEDS)]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=200)
    assert result.returncode == 1
    assert complaint in result.stdout
