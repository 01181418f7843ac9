"""Starting, forking and exiting, and the environment variables."""

import pytest
from support import run_python


def test_with_no_gpu_import_works_and_allocating_explains_itself():
    code = """
        import vrampool
        try:
            vrampool.pool().allocate(1)
        except vrampool.Error as error:
            print(error)
    """
    message = run_python(code, VRAMPOOL_BACKEND=None, CUDA_VISIBLE_DEVICES="").stdout
    assert "no usable GPU" in message
    assert "VRAMPOOL_BACKEND=simulated" in message


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("VRAMPOOL_BACKEND", "gpu"),
        ("VRAMPOOL_MAPPING", "page"),
        ("VRAMPOOL_LIMIT", "plenty"),
        ("VRAMPOOL_SIMULATED_MEMORY", "50%"),
        ("VRAMPOOL_SIMULATED_DEVICES", "0"),
    ],
)
def test_a_bad_variable_is_named(name, value):
    result = run_python("import vrampool; vrampool.pool()", check=False, **{name: value})
    assert name in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "name", ["VRAMPOOL_LIMIT", "VRAMPOOL_PINNED_LIMIT", "VRAMPOOL_MAPPING", "VRAMPOOL_DEBUG"]
)
def test_install_names_a_bad_variable_at_once(name):
    result = run_python("import vrampool; vrampool.install()", check=False, **{name: "abc"})
    assert name in result.stderr.splitlines()[-1]


def test_the_limit_variable_caps_each_device():
    code = "import vrampool; print(*(vrampool.pool(device=number).limit for number in (0, 1)))"
    assert (
        run_python(code, VRAMPOOL_LIMIT="50%", VRAMPOOL_SIMULATED_MEMORY="2GiB").stdout.split()
        == [str(2**30)] * 2
    )


def test_the_pinned_limit_variable_caps_the_pinned_pool_alone():
    code = """
        import pytest, vrampool
        kept = vrampool.pool("pinned").allocate("8MiB"), vrampool.pool().allocate("16MiB")
        with pytest.raises(vrampool.OutOfMemoryError, match="limit of 8.00 MiB.*VRAMPOOL_PINNED_LIMIT"):
            vrampool.pool("pinned").allocate(1)
    """
    run_python(code, VRAMPOOL_PINNED_LIMIT="8MiB")


def test_the_pinned_limit_variable_takes_a_share_of_the_hosts_memory():
    code = "import vrampool; print(vrampool.pool('pinned').limit)"
    half, quarter = (int(run_python(code, VRAMPOOL_PINNED_LIMIT=value).stdout) for value in (None, "25%"))
    assert quarter == half // 2


def test_exit_is_silent_with_blocks_live_and_work_pending():
    code = """
        import vrampool, support
        pool, stream = vrampool.pool(), support.Stream(held=True)
        pool.release_after = 0
        cycle = [pool.allocate("8MiB", stream), vrampool.empty(4, "f4").__dlpack__()]
        cycle.append(cycle)
        stream.fill(cycle[0], 1)
    """
    result = run_python(code)
    assert (result.stdout, result.stderr) == ("", "")


def test_a_forked_child_cannot_harm_its_parent():
    code = """
        import os, sys, vrampool
        pool = vrampool.pool()
        pool.release_after = 5
        buffer, dropped = pool.allocate(4), pool.allocate(4)
        buffer.write(b"mine")
        if os.fork() == 0:
            for use in (lambda: buffer.write(b"oops"), lambda: pool.allocate(4), vrampool.free_unused):
                try:
                    use()
                except vrampool.Error as error:
                    print("forked" in str(error))
            buffer.free()
            del dropped
            sys.exit()
        print(os.wait()[1], buffer.read(), pool.in_use)
    """
    assert run_python(code).stdout.split() == ["True"] * 3 + ["0", "b'mine'", "1024"]


def test_a_child_forked_before_first_use_has_pools_of_its_own():
    code = """
        import os, vrampool
        vrampool.install(limit="1GiB")
        if os.fork() == 0:
            print(vrampool.pool().allocate(4).nbytes, vrampool.pool().limit)
        else:
            os.wait()
    """
    assert run_python(code).stdout.split() == ["4", str(2**30)]
