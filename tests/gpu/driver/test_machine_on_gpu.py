"""What the pool makes of the real machine."""

import sys

import pytest
from support import run_python
from support.building import output_of


def test_the_doctor_tries_a_page_without_a_context():
    code = """
        from vrampool import _core
        plan = _core.plan_pages(0)
        print(plan.addresses > 0, plan.traits.descriptor, _core.has_context(0), plan.refusals)
    """
    assert run_python(code).stdout.startswith("True True False")
    assert "pages for file descriptors" in output_of(
        sys.executable, "-m", "vrampool", "doctor", COLUMNS="999"
    )


@pytest.mark.parametrize("spare_descriptors", [200, 10, 0])
def test_a_forked_childs_pinned_memory_is_its_own(spare_descriptors):
    code = f"""
        import contextlib, os, resource, vrampool
        from support import MIB, holds_only

        pinned, on_device = vrampool.pool("pinned"), vrampool.pool().allocate(4 * MIB)
        (written, say_written), (trimmed, say_trimmed) = os.pipe(), os.pipe()
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        taken = []
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.dup(1))
        for descriptor in taken[len(taken) - min({spare_descriptors}, len(taken)) :]:
            os.close(descriptor)

        blocks = [pinned.allocate(4 * MIB) for _ in range(20)]
        views = [memoryview(block) for block in blocks]
        for view in views:
            view[:] = bytes([1]) * len(view)
        if os.fork() == 0:
            os.close(say_trimmed)
            for view in views:
                view[0] = 2
            os.write(say_written, b"!")
            os.read(trimmed, 1)
            os._exit(0 if all((view[0], view[-1]) == (2, 1) for view in views) else 1)
        os.close(say_written)
        os.read(written, 1)
        for block in blocks:
            vrampool.copy(on_device, block)
            assert holds_only(block, 1) and holds_only(on_device, 1)
        del views, view, block, blocks[::2]
        assert pinned.free_unused().reserved < 80 * MIB
        os.close(say_trimmed)
        assert os.wait()[1] == 0
        assert all(holds_only(block, 1) for block in blocks)
    """
    run_python(code)
