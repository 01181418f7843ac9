"""The manual's examples that need a GPU or one of its libraries."""

import pytest
from support.manual import EXAMPLES


@pytest.mark.parametrize(
    "example", [e for e in EXAMPLES if e.needs_gpu or '"cupy"' in e.code], ids=lambda e: e.name
)
def test_an_example_runs(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example.run()
