"""vrampool.dask on a real local cluster, whose workers are processes with a simulated device each."""

import pytest
from support import MIB, run_python

import vrampool

distributed = pytest.importorskip("distributed")


@pytest.fixture
def client():
    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, processes=True, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_one_call_reaches_every_worker_late_joiners_too(client):
    def is_installed():
        import sys

        return bool(sys.modules["vrampool._adapters.install"]._statuses)

    def take_and_drop(size):
        return vrampool.pool().allocate(size).nbytes

    client.register_plugin(vrampool.dask.Plugin(limit="64MiB"))
    client.cluster.scale(2)
    client.wait_for_workers(2)
    installed = client.run(is_installed)
    assert list(installed.values()) == [True, True]

    sizes = dict(zip(installed, (8 * MIB, 16 * MIB), strict=True))
    for worker, size in sizes.items():
        assert client.submit(take_and_drop, size, workers=[worker]).result() == size
        with pytest.raises(vrampool.OutOfMemoryError, match=r"limit of 64\.00 MiB"):
            client.submit(take_and_drop, 65 * MIB, workers=[worker], pure=False).result()
    assert {worker: stats.unused for worker, stats in vrampool.dask.stats(client).items()} == sizes

    kept = client.submit(lambda: vrampool.pool().allocate(4 * MIB), pure=False)
    distributed.wait(kept)
    assert sorted(stats.asleep for stats in vrampool.dask.sleep(client).values()) == [0, 4 * MIB]
    assert sorted(stats.in_use for stats in vrampool.dask.wake(client).values()) == [0, 4 * MIB]
    client.submit(lambda buffer: buffer.free(), kept).result()

    freed = vrampool.dask.free_unused(client)
    assert {worker: stats.reserved for worker, stats in freed.items()} == dict.fromkeys(sizes, 0)

    client.register_plugin(vrampool.dask.Plugin(limit=128 * MIB))
    assert client.run(lambda: vrampool.pool().limit) == dict.fromkeys(sizes, 128 * MIB)


@pytest.mark.parametrize("limit", ["lots", -1, 0.5])
def test_a_bad_limit_is_refused_before_it_reaches_a_worker(limit):
    with pytest.raises(vrampool.Error, match=str(limit)):
        vrampool.dask.Plugin(limit=limit)


def test_only_a_client_will_do():
    with pytest.raises(TypeError, match=r"must be a distributed\.Client, not None"):
        vrampool.dask.stats(None)


def test_dask_is_imported_only_when_it_is_asked_for():
    code = """
        import sys, vrampool
        assert not {"dask", "distributed"} & set(sys.modules)
        sys.modules["distributed"] = None
        vrampool.dask
    """
    assert "pip install 'vrampool[dask]'" in run_python(code, check=False).stderr.splitlines()[-1]
