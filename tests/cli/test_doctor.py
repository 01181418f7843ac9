"""`vrampool doctor`, as a user runs it."""

import os
import re
import subprocess
import sys

import pytest
from support import run_python

from vrampool._adapters import LIBRARIES


def rows_of(output):
    rows = re.split(r"\n(?=\S)", output.strip())
    return dict(re.split(" {2,}", re.sub(r" *\n *", "\n", row.strip()), maxsplit=1) for row in rows)


def doctor(status, **variables):
    environment = os.environ | {"COLUMNS": "1000"} | variables
    command = [sys.executable, "-m", "vrampool", "doctor"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (status, "")
    return rows_of(result.stdout)


def test_it_shows_the_devices_and_every_library():
    rows = doctor(0, VRAMPOOL_SIMULATED_MEMORY="8GiB", VRAMPOOL_LIMIT="50%", VRAMPOOL_MAPPING="slabs")
    assert rows["Driver"] == "the simulated device"
    assert rows["Device 0"] == rows["Device 1"] == "simulated, 8.00 GiB, plain slabs, limit 4.00 GiB"
    assert rows["Device 0 uses"] == "slabs, as VRAMPOOL_MAPPING asks"
    assert rows["VRAMPOOL_LIMIT"] == "'50%'"
    for library in LIBRARIES:
        assert re.match("absent: .* is not installed|left out: .*simulated device", rows[library])


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"VRAMPOOL_BACKEND": "cuda", "CUDA_VISIBLE_DEVICES": ""}, "VRAMPOOL_BACKEND=simulated"),
        ({"VRAMPOOL_BACKEND": "gpu"}, "VRAMPOOL_BACKEND must be"),
        ({"VRAMPOOL_LIMIT": "lots"}, "VRAMPOOL_LIMIT: "),
        ({"VRAMPOOL_PINNED_LIMIT": "-1"}, "VRAMPOOL_PINNED_LIMIT: "),
    ],
)
def test_it_names_what_keeps_the_pool_from_working(variables, cause):
    assert cause in doctor(1, **variables)["Problem"]


def test_it_imports_each_library_to_learn_whether_it_can_be_pooled(tmp_path):
    (tmp_path / "sound.py").write_text("__version__ = '1.2'")
    (tmp_path / "damaged.py").write_text("raise OSError('libmissing.so')")
    code = f"""
        import sys, types
        from vrampool import _adapters, _cli, _core
        sys.path.append({str(tmp_path)!r})
        [_adapters.LIBRARIES.pop(name) for name in list(_adapters.LIBRARIES) if name != "driver"]
        _adapters.LIBRARIES.update(sound="sound", damaged="damaged")
        adapter = types.SimpleNamespace(check=lambda: None, hook=lambda: ("pooled", "no snag"))
        sys.modules["vrampool._adapters.sound"] = adapter
        _core.is_simulated = _core.check_cuda_driver = lambda: False
        _cli.main(["doctor"])
    """
    rows = rows_of(run_python(code, COLUMNS="1000").stdout)
    assert rows["sound 1.2"] == "pooled: no snag"
    assert rows["damaged"] == "left out: importing it failed: libmissing.so"
