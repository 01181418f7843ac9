"""What `install()` makes of Numba, cuda.core, RMM and JAX, on stand-ins. tests/gpu has the real ones."""

import os
import textwrap

import pytest
from support import run_python

# Only as much of each as its adapter touches.
STAND_INS = {
    "numba_cuda/__init__.py": "import os; __version__ = os.environ.get('VERSION', '0.30.4')",
    "numba/__init__.py": "",
    "numba/cuda/__init__.py": "import os; assert not os.environ.get('BROKEN'), 'a file is missing'",
    "numba/cuda/core/config.py": "ENABLE_CUDASIM = False",
    "numba/cuda/cudadrv/driver.py": "",
    "cuda/bindings/driver.py": "CUdeviceptr = CUresult = int",
    "cuda/core/__init__.py": """
        import os
        __version__ = os.environ.get("VERSION", "1.3.1")
        class MemoryResource: ...
        class Device:
            device_id, _memory_resource = 0, None
            memory_resource = property(lambda self: "its own")
    """,
    "rmm/__init__.py": "import os, rmm.mr as mr; __version__ = os.environ.get('VERSION', '26.10.00')\n"
    "reinitialize = mr._resources.clear",
    "rmm/mr.py": """
        import collections
        class CudaMemoryResource: ...
        Adaptor = collections.namedtuple("Adaptor", "upstream_mr")
        CallbackMemoryResource = collections.namedtuple("CallbackMemoryResource", "allocate deallocate")
        _resources = collections.defaultdict(CudaMemoryResource)
        get_per_device_resource, set_per_device_resource = _resources.__getitem__, _resources.__setitem__
        set_current_device_resource = lambda resource: _resources.update({0: resource})
    """,
    "jax/__init__.py": "import os; __version__ = os.environ.get('VERSION', '0.11.2')",
    "jax/_src/xla_bridge.py": """
        from types import SimpleNamespace
        _plugins_registered, _backends = False, {}
        def _init_backend(platform):
            device = SimpleNamespace(local_hardware_id=1, memory_stats=lambda: None)
            return SimpleNamespace(local_devices=lambda: [device])
        def start(platform):
            global _plugins_registered
            _plugins_registered, _backends[platform] = True, _init_backend(platform)
    """,
}
# install() hooks nothing on the simulated device, so it is told that there is a GPU.
PRELUDE = """
import os, sys, types, warnings, pytest, vrampool, vrampool._adapters.install
vrampool._adapters.install._core = types.SimpleNamespace(check_environment=lambda: None,
    is_simulated=lambda: False, check_cuda_driver=lambda: None, require_plain_copies=lambda: None)
sys.modules.update(torch=None, cupy=None)
for name in [name for name in sys.modules if name.partition(".")[0] == "cuda"]:
    del sys.modules[name]
sys.meta_path = [finder for finder in sys.meta_path if "Numba" not in type(finder).__name__]
sys.path.insert(0, os.environ["STAND_INS"])
"""
ALLOCATOR, PREALLOCATE = "XLA_PYTHON_CLIENT_ALLOCATOR", "XLA_PYTHON_CLIENT_PREALLOCATE"


@pytest.fixture
def run(tmp_path):
    for name, source in STAND_INS.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(source))
    (tmp_path / "cuda/bindings/__init__.py").touch()

    def run_beside_stand_ins(code, **variables):
        defaults = {"STAND_INS": os.fspath(tmp_path), ALLOCATOR: None, PREALLOCATE: None}
        run_python(PRELUDE + textwrap.dedent(code), **defaults | variables)

    return run_beside_stand_ins


@pytest.mark.parametrize(("version", "cause"), [("0.1.0", "too old"), ("99.0", "too new")])
def test_an_unsupported_version_warns_once_and_raises_by_name(run, version, cause):
    code = f"""
        vrampool.install()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            import cuda.core, jax, numba.cuda, rmm
            vrampool.install()
        assert ["{cause}" in str(warning.message) for warning in caught] == [True] * 4
        for name in ("numba", "cuda.core", "rmm", "jax"):
            with pytest.raises(vrampool.Error, match=f"put {{name}} on the pool: .*{version} is {cause}"):
                vrampool.install(name)
        assert cuda.core.Device().memory_resource == "its own" and "{ALLOCATOR}" not in os.environ
        assert type(rmm.mr.get_per_device_resource(0)) is rmm.mr.CudaMemoryResource
    """
    run(code, VERSION=version)


def test_numba_without_its_gpu_target_is_absent(run):
    run("""
        sys.modules["numba_cuda"] = None
        assert vrampool.install()["numba"] == ("absent", "numba_cuda is not installed")
    """)


def test_a_broken_library_is_named_with_its_own_error(run):
    code = """
        assert vrampool.install()["numba"].state == "on import"
        with pytest.raises(vrampool.Error, match="importing it failed: a file is missing"):
            vrampool.install("numba")
    """
    run(code, BROKEN="1")


def test_a_submodule_is_hooked_when_it_is_imported_and_only_once(run):
    run("""
        assert vrampool.install()["cuda.core"].state == "on import" and "cuda" not in sys.modules
        from cuda.core import Device

        resource, hooked = Device().memory_resource, Device.memory_resource
        assert resource.device_id == 0
        assert vrampool.install("cuda.core")["cuda.core"].state == "pooled"
        assert Device.memory_resource is hooked and Device().memory_resource is resource
    """)


def test_rmm_frees_after_the_stream_that_it_names(run):
    run("""
        from support import MIB, Stream, simulator
        import rmm

        Stream.__cuda_stream__ = lambda self: (0, self.ptr)
        vrampool.install("rmm")
        resource, maker, user = rmm.mr.get_per_device_resource(0), Stream(), Stream(held=True)
        start = resource.allocate(8 * MIB, maker)
        resource.deallocate(start, 8 * MIB, maker)
        assert resource.allocate(8 * MIB, maker) == start
        assert vrampool.stats().by_library == {"rmm": 8 * MIB}
        simulator.fill(start, 8 * MIB, 7, user.ptr)
        resource.deallocate(start, 8 * MIB, user)
        end = vrampool._core.Mark(0, user.ptr)
        assert resource.allocate(8 * MIB, maker) == start and end.has_finished(), "as after cudaFree"
        resource.deallocate(resource.allocate(0, maker), 0, maker)
    """)


def test_replacing_rmms_resource_under_a_limit_warns_at_once(run):
    run("""
        import rmm

        vrampool.install("rmm", limit="1GiB")
        with pytest.warns(RuntimeWarning, match="left rmm .* limit does not cover it"):
            rmm.mr.set_current_device_resource(object())
    """)


def test_release_after_starts_only_on_the_gpus_that_jax_uses(run):
    run(f"""
        from jax._src import xla_bridge

        assert vrampool.install("jax")["jax"].state == "cooperating"
        assert (os.environ["{ALLOCATOR}"], os.environ["{PREALLOCATE}"]) == ("cuda_async", "false")
        xla_bridge.start("cpu")
        assert vrampool.pool(device=1).release_after is None
        xla_bridge.start("cuda")
        assert [vrampool.pool(device=number).release_after for number in (0, 1)] == [None, 1]
    """)


@pytest.mark.parametrize("seconds", [None, 30])
def test_jax_leaves_the_programs_release_after_alone(run, seconds):
    run(f"""
        from jax._src import xla_bridge

        vrampool.pool(device=1).release_after = {seconds}
        vrampool.install("jax")
        xla_bridge.start("cuda")
        assert vrampool.pool(device=1).release_after == {seconds}
    """)


@pytest.mark.parametrize(("name", "value"), [(ALLOCATOR, "platform"), (PREALLOCATE, "true")])
def test_the_users_jax_settings_are_kept(run, name, value):
    code = f"""
        assert "{name}={value} is kept" in vrampool.install("jax")["jax"].reason
        assert os.environ["{name}"] == "{value}"
    """
    run(code, **{name: value})


def test_a_running_jax_cooperates_only_if_it_is_on_the_drivers_pool(run):
    started = """
        from jax._src import xla_bridge
        xla_bridge.start("cuda")
    """
    refused = f"""
        with pytest.raises(vrampool.Error, match="started its backend already"):
            vrampool.install("jax")
        assert "{ALLOCATOR}" not in os.environ and vrampool.pool(device=1).release_after is None
    """
    accepted = """
        vrampool.install("jax")
        assert vrampool.pool(device=1).release_after == 1
    """
    run(started + refused)
    run(started + accepted, **{ALLOCATOR: "cuda_async", PREALLOCATE: "false"})


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ("sys.modules['rmm'] = None", "not installed"),
        ("import rmm; rmm.__version__ = '1.0'", "too old"),
        ("import rmm; rmm.mr.set_per_device_resource(0, object())", "another memory resource"),
        ("import rmm; del rmm.mr.get_per_device_resource", "not as vrampool expects"),
        ("kept = vrampool.pool().allocate('2GiB')", "limit"),
    ],
)
def test_an_install_that_can_be_told_to_fail_changes_nothing(run, trouble, cause):
    run(f"""
        {trouble}
        with pytest.raises(vrampool.Error, match="{cause}"):
            vrampool.install("cuda.core", "jax", "rmm", limit="1GiB")
        from cuda.core import Device
        assert Device().memory_resource == "its own" and "{ALLOCATOR}" not in os.environ
        assert vrampool.pool().limit is vrampool.pool(device=1).limit is None
        assert vrampool.install("cuda.core").keys() - {{"driver"}} == {{"cuda.core"}}
    """)


# RMM's stand-in, with a fault in the second device's swap.
FAULTY_RMM = """
        import pathlib
        source = pathlib.Path(os.environ["STAND_INS"], "rmm/mr.py")
        source.write_text(source.read_text() + "def set_per_device_resource(device, resource):\\n"
            "    if device == 1: raise {}\\n"
            "    _resources[device] = resource")
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
"""


@pytest.mark.parametrize("fault", ["ImportError", "OSError", "SystemExit"])
def test_a_hook_that_raises_leaves_the_import_working_and_the_library_as_it_was(run, fault):
    code = f"""
        vrampool.install()
        with pytest.warns(RuntimeWarning, match="left rmm on its own allocator.*{fault}") as caught:
            import rmm
        assert [warning.filename for warning in caught] == ["<string>"]
        assert vrampool.install()["rmm"].state == "left out"
        assert type(rmm.mr.get_per_device_resource(0)) is rmm.mr.CudaMemoryResource
    """
    run(FAULTY_RMM.format(fault) + code)


@pytest.mark.parametrize("fault", ["ImportError", "vrampool.Error", "KeyboardInterrupt"])
def test_a_hook_that_fails_after_its_swap_is_not_called_left_out(run, fault):
    run(f"""
        from cuda.core import Device
        from vrampool._adapters import cuda_core

        def hook(swap=cuda_core.hook):
            swap()
            raise {fault}("too late")

        cuda_core.hook = hook
        is_passed_on = {fault} is KeyboardInterrupt
        with pytest.raises({fault}) if is_passed_on else pytest.warns(match="cuda.core only in part"):
            vrampool.install()
        state, reason = vrampool.install()["cuda.core"]
        assert state == "pooled" and "too late" in reason and Device().memory_resource.device_id == 0
    """)


@pytest.mark.parametrize(
    ("steps", "variable", "expected"),
    [
        ("vrampool.install(); import rmm", None, [False]),
        ("vrampool.install(); import rmm", "1GiB", [True]),
        ("vrampool.install(limit='1GiB'); import rmm", None, [True]),
        ("import rmm; vrampool.install(limit='1GiB')", None, [True]),
        ("vrampool.pool().limit = '1GiB'; import rmm; vrampool.install()", None, [True]),
        ("import rmm; vrampool.install(); vrampool.install('jax', limit='1GiB')", None, [False, True]),
        (
            "import rmm; vrampool.install(); vrampool.pool().limit = 9",
            None,
            [False, True],
        ),
        ("import rmm; vrampool.install(); vrampool.pool('pinned').limit = '1GiB'", None, [False]),
        ("import rmm; vrampool.install(); vrampool.pool().limit = None", None, [False]),
    ],
)
def test_the_warning_says_that_the_limit_misses_a_library(run, steps, variable, expected):
    code = f"""
        import rmm.mr
        rmm.mr.set_per_device_resource(0, object())
        del sys.modules["rmm"]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            {steps}
            vrampool.install()
        assert ["limit does not cover it" in str(warning.message) for warning in caught] == {expected}
    """
    run(code, VRAMPOOL_LIMIT=variable)


def test_a_library_that_the_program_takes_off_the_pool_is_reported(run):
    run("""
        import rmm

        warnings.simplefilter("error")
        vrampool.install("rmm")
        resources = rmm.mr._resources
        resources.update({device: rmm.mr.Adaptor(ours) for device, ours in resources.items()})
        assert vrampool.install("rmm")["rmm"].state == "pooled"
        resources.clear()
        assert vrampool.install("rmm")["rmm"].state == "left out"
        with pytest.warns(RuntimeWarning, match="another allocator after install.*limit does not cover"):
            vrampool.pool().limit = "1GiB"
    """)
