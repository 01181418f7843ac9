"""The extension, in a real IPython kernel on the simulated device."""

from html.parser import HTMLParser

import pytest
from support import MIB, run_python
from support.suites.notebook import kernel

import vrampool

HOSTILE = '<img src=x onerror="alert(1)">&\'"'
PRELUDE = """
import vrampool
def take(mib):
    return vrampool.pool().allocate(mib << 20)
def cell(count):
    kept = []
    for _ in range(count):
        kept.append(take(8))
"""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.bars = set(), [], {}
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        attributes = dict(attributes)
        assert set(attributes) <= {"class", "style", "title"}
        if "title" in attributes:
            self.bars[attributes["title"]] = float(attributes["style"].split()[1].rstrip("%;"))

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with kernel(tmp_path_factory.mktemp("kernel"), VRAMPOOL_LIMIT="64MiB") as run:
        run("%load_ext vrampool")
        assert run("%vrampool").text == "Nothing has used the pool yet.\n"
        yield run


@pytest.fixture
def run(notebook):
    notebook("%reset -f")
    notebook("%vrampool forget")
    notebook(PRELUDE + "vrampool.free_unused(); assert vrampool.pool().in_use == 0")
    return notebook


def in_use(run):
    return int(run("print(vrampool.pool().in_use)").text) // MIB


def test_it_loads_late_and_the_error_says_to(tmp_path):
    with kernel(tmp_path, VRAMPOOL_LIMIT="64MiB") as run:
        run(PRELUDE + "early = take(16); early.write(b'kept')")
        run("cell(9)", raises=True)
        assert "run `%load_ext vrampool` and `%vrampool forget`" in run("take(8)", raises=True).error
        assert run("print(vrampool._adapters.statuses.decided)").text == "{}\n"
        for magic in ("%load_ext vrampool", "%reload_ext vrampool"):
            run(magic)
            run("%vrampool forget")
            assert "python 16.00 MiB" in " ".join(run("%vrampool").text.split())
        assert "'torch'" in run("print(vrampool._adapters.statuses.decided)").text
        assert run("print(early.read(4))").text == "b'kept'\n"


def test_the_magic_and_stats_show_a_chart_and_a_table_in_which_names_stay_text(run):
    run(f"""
with vrampool.region({HOSTILE!r}):
    mine = vrampool.Buffer(vrampool.pool()._native, 24 << 20, owner=vrampool._core.owner({HOSTILE!r}))
other = take(8)""")
    for cell in ("%vrampool", "vrampool.stats()"):
        output = run(cell)
        page = Page(output.html)
        assert page.tags == {"div", "strong", "span", "bdi", "table", "caption", "tr", "td"}
        assert page.texts.count(HOSTILE) == 4  # as a library and as a region, in the chart and in the table
        assert page.bars["python 8.00 MiB"] == 25
        assert "in use 32.00 MiB" in " ".join(output.text.split())


def test_a_bad_word_gets_one_line(run):
    assert run("%vrampool frget", raises=True).error == "%vrampool takes nothing, or `forget`, not 'frget'"


def test_the_last_traceback_is_named_and_can_be_let_go(run):
    assert "traceback" not in run("cell(9)", raises=True).error
    assert "the last traceback 64.00 MiB" in " ".join(run("%vrampool").text.split())
    assert "freed 64.00 MiB" in run("%vrampool forget").text
    run("cell(9)", raises=True)
    error = run("cell(1)", raises=True).error
    assert "the last traceback holds 64.00 MiB" in error
    assert "history" not in error
    run("%vrampool forget")
    assert in_use(run) == 0


def test_forgetting_reaches_a_traceback_that_a_variable_has_too(run):
    run("cell(9)", raises=True)
    run("import sys; saved = sys.last_value")
    run("%vrampool forget")
    assert in_use(run) == 0


def test_the_output_history_is_named_and_can_be_let_go(run):
    run("named = take(8); named")
    for _ in range(5):
        run("{'result': [take(8)]}")
    run("_ = take(4)")
    error = run("take(32)", raises=True).error
    assert (
        "the output history holds 40.00 MiB that nothing else uses: to let go, run `%vrampool forget`"
        in error
    )
    assert "traceback" not in error
    assert "freed 40.00 MiB" in run("%vrampool forget").text
    assert run("print(named.nbytes >> 20, _.nbytes >> 20)").text == "8 4\n"
    assert run("6 * 7").text == "42"


def test_a_crowd_of_names_leaves_the_chart_readable():
    many = {f"library {number}": number * MIB for number in range(1, 101)}
    stats = vrampool.Stats(5050 * MIB, 5050 * MIB, 0, 0, 0, 0, many, {}, 0)
    bars = Page(stats._repr_html_()).bars
    assert list(bars)[0::6] == ["library 100 100.00 MiB", "94 more 4.36 GiB"]
    assert sum(bars.values()) == pytest.approx(100, abs=0.05)
    assert Page(vrampool.Stats(0, 0, 0, 0, 0, 0, {}, {}, 0)._repr_html_()).bars == {}


def test_none_of_these_places_is_imported_unless_it_is_used():
    run_python("""
        import sys, vrampool
        vrampool.install()
        repr(vrampool.stats())
        ours = {"vrampool._notebook", "vrampool._pool.chart", "vrampool.ray"}
        assert not ours & set(sys.modules)
        import vrampool._cli.metrics, vrampool._cli.run
        assert not {"IPython", "ray", "prometheus_client"} & set(sys.modules)
    """)
