"""Tests run on the simulated device, but for those under gpu/, which need a run of their own."""

import gc
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

GPU_TESTS = Path(__file__).resolve().parent / "gpu"
IN_NEW_PROCESS = "TEST_IS_IN_NEW_PROCESS"


def pytest_configure(config):
    if IN_NEW_PROCESS in os.environ:
        return
    on_gpu = any(
        Path(argument.split("::")[0]).resolve().is_relative_to(GPU_TESTS) for argument in config.args
    )
    for name in [name for name in os.environ if name.startswith("VRAMPOOL_")]:
        del os.environ[name]
    os.environ["VRAMPOOL_BACKEND"] = "cuda" if on_gpu else "simulated"
    os.environ["VRAMPOOL_SIMULATED_DEVICES"] = "2"
    # A thousand processes start. Each would compile the tests again, and start threads for NumPy.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # So that no test talks to the user's own programs, or to those of a test that runs beside it.
    folder = tempfile.mkdtemp(prefix="vrampool-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["VRAMPOOL_NEIGHBOURS"] = folder


def pytest_collection_finish():
    """Most tests collect garbage, which would go through all that the test files import."""
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("new_process")
    if marker is None or IN_NEW_PROCESS in os.environ:
        return None
    environment = os.environ | marker.kwargs | {IN_NEW_PROCESS: "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    options = ["-q", "--tb=short", "--no-header", "--disable-warnings", "-p", "no:cacheprovider"]
    child = subprocess.run(
        [sys.executable, "-m", "pytest", *options, pyfuncitem.nodeid],
        cwd=pyfuncitem.config.rootpath,
        env=environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    if child.returncode != 0 or "1 passed" not in child.stdout:
        pytest.fail(f"exit status {child.returncode}\n{child.stdout}{child.stderr}", pytrace=False)
    return True


@pytest.fixture
def pool():
    """The device pool, empty before the test and checked to be so after it."""
    from support import clean_pool

    with clean_pool("device") as device_pool:
        yield device_pool


@pytest.fixture(params=["device", "pinned", "managed"])
def any_pool(request):
    from support import clean_pool

    with clean_pool(request.param) as pool_of_kind:
        yield pool_of_kind
