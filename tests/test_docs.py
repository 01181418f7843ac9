"""The manual's links, and its examples that need no GPU."""

import dataclasses
import re
import shutil

import pytest
from support.building import NVCC
from support.manual import EXAMPLES, PAGES, ROOT

import vrampool


@pytest.mark.parametrize("example", [e for e in EXAMPLES if not e.needs_gpu], ids=lambda e: e.name)
def test_an_example_runs(example, tmp_path, monkeypatch):
    if (example.code.startswith("nvcc") and not NVCC) or (
        example.language == "cmake" and not shutil.which("cmake")
    ):
        pytest.skip("its build tool is not installed")
    monkeypatch.chdir(tmp_path)
    example._replace(code=example.code.replace('library="cupy"', 'library="numpy"')).run()


def test_each_message_of_the_troubleshooting_page_is_in_the_source():
    files = [path for folder in ("core", "src") for path in (ROOT / folder).rglob("*.[chp][py]*")]
    source = "".join(path.read_text() for path in files if path.suffix != ".pyc")
    source = re.sub(r'"\s*f?"', "", source)  # joins the parts of a long string
    page = (ROOT / "docs/troubleshooting.md").read_text()
    assert [words for words in re.findall(r"^\| `(.*?)`", page, re.MULTILINE) if words not in source] == []


def test_the_manual_has_every_public_name():
    names = {*vrampool.__all__, *(field.name for field in dataclasses.fields(vrampool.Stats))}
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert {name for name in names if not re.search(rf"[`.]{name}\b", manual)} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
