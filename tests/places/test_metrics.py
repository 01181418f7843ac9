"""`vrampool metrics`, read with Prometheus's own parser."""

import contextlib
import socket
import subprocess
import sys
import urllib.request

import pytest
from support import MIB, run_python
from support.children import Child, held
from support.neighbours import command, join, keep, top

import vrampool
from vrampool import _core
from vrampool._neighbours.overview import Card, Overview, Process

prometheus_client = pytest.importorskip("prometheus_client")
parser = pytest.importorskip("prometheus_client.parser")

HOSTILE = 'a"} 1\nvrampool_forged{x="\\'


@contextlib.contextmanager
def serving():
    words = [sys.executable, "-m", "vrampool", "metrics", "--port", "0"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield server.stderr.readline().split()[-1]
            server.terminate()
            assert (server.wait(30), server.stderr.read()) == (0, "")
        finally:
            server.kill()


def parsed(text):
    samples = [each for family in parser.text_string_to_metric_families(text) for each in family.samples]
    assert len({(each.name, *each.labels.items()) for each in samples}) == len(samples)
    return samples


def scrape(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as answer:
        return parsed(answer.read().decode())


def keep_under_a_hostile_name():
    held["named"] = vrampool.Buffer(vrampool.pool()._native, 4 * MIB, owner=_core.owner(HOSTILE))


def figures(samples, pid):
    return {
        (
            each.name.removeprefix("vrampool_"),
            each.labels.get("library") or each.labels.get("state"),
        ): each.value
        for each in samples
        if each.labels.get("pid") == str(pid)
    }


def test_it_follows_what_top_shows(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("VRAMPOOL_NEIGHBOURS", str(tmp_path_factory.mktemp("n")))
    with serving() as url, Child() as child:
        assert url.startswith("http://127.0.0.1:")
        assert scrape(url) == []
        pid = child(join, {"share": True})
        child(keep, 8 * MIB)
        child(keep_under_a_hostile_name)
        row = top()[pid]
        awake = figures(scrape(url), pid)
        assert awake["in_use_bytes", None] == row["in_use"] == 12 * MIB
        assert awake["reserved_bytes", None] == row["reserved"]
        assert awake["process_info", "shares"] == 1
        assert {name: nbytes for (series, name), nbytes in awake.items() if series == "library_bytes"} == {
            "python": 8 * MIB,
            HOSTILE: 4 * MIB,
        }

        child(vrampool.sleep)
        asleep = figures(scrape(url), pid)
        assert (asleep["asleep_bytes", None], asleep["in_use_bytes", None]) == (12 * MIB, 0)
        assert asleep["paged_out_bytes_total", None] >= 12 * MIB
        assert asleep["process_info", "asleep"] == 1

        child.kill()
        assert figures(scrape(url), pid) == {}


def test_processes_that_look_alike_add_up_and_unknown_figures_are_left_out():
    from vrampool._cli.series import families_of

    twins = [Process(None, HOSTILE + "\udcff", 0, "GPU-1", "a new state", outside=size) for size in (1, 2)]

    class Fixed:
        def collect(self):
            return families_of(Overview([Card(0, "H100", 3, None, twins)], ["no NVML"]))

    samples = parsed(prometheus_client.generate_latest(Fixed()).decode())
    assert {each.name.removeprefix("vrampool_"): each.value for each in samples} == {
        "card_used_bytes": 3,
        "process_info": 2,
        "outside_bytes": 3,
        "note_info": 1,
    }
    assert {each.labels.get("program") for each in samples} == {None, HOSTILE + "\\udcff"}


def test_a_port_in_use_gets_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = command("metrics", "--port", taken.getsockname()[1])
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.endswith(
        "Address already in use: choose another with --port, or stop the program that has it"
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--port", "70000"], "from 0 to 65535"),
        (["--host", "a..b"], "give --host an address of this machine"),
    ],
)
def test_a_bad_option_gets_one_line(words, cause):
    result = command("metrics", *words)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, cause in line) == (1, True)


def test_a_missing_extra_gets_one_line():
    code = """
        import sys
        sys.modules["prometheus_client"] = None
        from vrampool._cli import main
        main(["metrics"])
    """
    (line,) = run_python(code, check=False).stderr.splitlines()
    assert line.endswith("pip install 'vrampool[metrics]'")
