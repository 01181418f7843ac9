"""What the extras install."""

import re
from collections import defaultdict
from importlib import metadata


def test_each_library_has_an_extra_for_each_cuda_and_only_cupys_own_install_a_cupy():
    extras = defaultdict(list)
    for requirement in metadata.requires("vrampool"):
        wanted, _, marker = requirement.partition(";")
        extras["".join(re.findall(r'extra == "(.*)"', marker))].append(wanted)
    for library in ("cupy", "numba", "cuda-core", "rmm", "jax"):
        for name, version in [(library, "13"), (f"{library}-cu12", "12")]:
            assert re.findall(r"cu(?:da)?(1\d)", " ".join(extras[name])) == [version], name
    assert {name for name, wanted in extras.items() if "cupy" in " ".join(wanted)} == {"cupy", "cupy-cu12"}
