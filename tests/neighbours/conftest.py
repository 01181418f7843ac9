import contextlib
import tempfile
from pathlib import Path

import pytest
from support.children import Child
from support.neighbours import join


@pytest.fixture
def folder(monkeypatch, tmp_path):
    """Every process that the test starts has the same card of 200 MiB, and meets the others here."""
    with tempfile.TemporaryDirectory() as name:  # a socket's path must be short
        monkeypatch.setenv("VRAMPOOL_NEIGHBOURS", name)
        monkeypatch.setenv("VRAMPOOL_SIMULATED_CARDS", str(tmp_path / "card"))
        monkeypatch.setenv("VRAMPOOL_SIMULATED_MEMORY", "200MiB")
        monkeypatch.setenv("VRAMPOOL_SIMULATED_DEVICES", "1")
        yield Path(name)


@pytest.fixture
def start(folder):
    """Starts a process that calls install() with these options."""
    with contextlib.ExitStack() as children:

        def start(**options):
            child = children.enter_context(Child())
            child.pid = child(join, options)
            return child

        yield start
