"""The cases that run on the stand-in, against the real driver."""

import ctypes
import re
from pathlib import Path

import pytest
from support import stand_in
from support.building import output_of

CASES = [
    pytest.param(case, watch, marks=[pytest.mark.alone] * (case == "unused_memory_makes_room"))
    for case, watch in stand_in.watch_cases()
]


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    def fill(folder):
        ctypes.CDLL("libcuda.so.1")
        driver = re.search(r"/\S*libcuda\.so\S*", Path("/proc/self/maps").read_text())[0]
        stand_in.build_watch_cases(folder, f"-L{Path(driver).parent}")

    return stand_in.built_once(tmp_path_factory, "watch_cases", fill) / "cases"


@pytest.mark.parametrize(("case", "watch"), CASES)
def test_case(cases, case, watch):
    assert output_of(cases, case, WATCH=watch) == "passed\n"
