"""`install()` where there is no GPU. tests/gpu has the real libraries."""

import sys
import warnings
import weakref

import pytest
from support import GIB, MIB

import vrampool
from vrampool._adapters import require_version
from vrampool._adapters.import_hook import after_import


@pytest.fixture
def fake_cupy(tmp_path, monkeypatch):
    (tmp_path / "cupy.py").write_text("raise AssertionError('install() imported it')")
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.new_process
def test_on_the_simulated_device_a_library_is_left_out_with_one_warning(fake_cupy):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert vrampool.install()["cupy"].state == vrampool.install()["cupy"].state == "left out"
    assert sum("cupy" in str(warning.message) for warning in caught) == 1
    with pytest.raises(vrampool.Error, match=r"can't put cupy on the pool: .*simulated"):
        vrampool.install("cupy")


@pytest.mark.new_process
def test_a_missing_library_is_absent_and_raises_only_by_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert vrampool.install()["cupy"] == ("absent", "it is not installed")
    with pytest.raises(vrampool.Error, match="not installed"):
        vrampool.install("cupy", limit="1GiB")
    assert vrampool.pool().limit is None


def test_an_unknown_library_is_named():
    with pytest.raises(ValueError, match="unknown library 'pytorch': choose from 'torch'"):
        vrampool.install("pytorch")


@pytest.mark.new_process
def test_the_limit_covers_present_and_future_pools_or_none():
    with vrampool.pool(device=1).allocate(64 * MIB):
        vrampool.install(limit="25%")
        assert [vrampool.pool(device=number).limit for number in (0, 1)] == [20 * GIB] * 2
        for limit in ("32MiB", "lots"):
            with pytest.raises(vrampool.Error):
                vrampool.install(limit=limit)
        assert [vrampool.pool(device=number).limit for number in (0, 1)] == [20 * GIB] * 2


@pytest.mark.parametrize(("version", "cause"), [("2.9.1", "too old"), ("2.15.0a0+git1", "too new")])
def test_an_unsupported_version_is_named(version, cause):
    require_version("PyTorch", "2.14.1+cu130", (2, 11), (2, 14))
    with pytest.raises(vrampool.Error, match=f"{cause}: vrampool supports 2.11 to 2.14"):
        require_version("PyTorch", version, (2, 11), (2, 14))


def test_a_hook_runs_once_after_the_import_and_leaves_no_trace(tmp_path, monkeypatch):
    (tmp_path / "latecomer.py").write_text("ready = True")
    monkeypatch.syspath_prepend(tmp_path)
    finders, seen = list(sys.meta_path), []
    after_import("latecomer", lambda: seen.append(sys.modules["latecomer"].ready))
    import latecomer

    assert (seen, sys.meta_path) == ([True], finders)
    assert "vrampool" not in type(latecomer.__spec__.loader).__module__


@pytest.mark.new_process
def test_the_callback_that_another_replaces_is_not_kept():
    def callback():
        pass

    reference = weakref.ref(callback)
    vrampool._core.neighbours.call_after_sleep(callback)
    del callback
    assert reference() is not None
    vrampool._core.neighbours.call_after_sleep(lambda: None)
    assert reference() is None
