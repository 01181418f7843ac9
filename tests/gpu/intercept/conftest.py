"""Builds a library that takes its memory with cudaMalloc, and knows nothing of vrampool."""

from pathlib import Path

import pytest
from support.building import NVCC, output_of

SOURCE = Path(__file__).with_name("programs") / "plain.cu"


@pytest.fixture(scope="session")
def nvcc():
    return NVCC or pytest.skip("there is no nvcc")


@pytest.fixture
def plain_library(request, nvcc, tmp_path):
    """Its runtime is static, unless the test's parameter is "shared"."""
    runtime = ["-cudart", getattr(request, "param", "static")]
    toolkit = ["-Xlinker", f"-rpath={Path(nvcc).resolve().parents[1] / 'lib64'}"]
    library = tmp_path / "libplain.so"
    output_of(
        nvcc, "-arch=native", "-shared", "-Xcompiler", "-fPIC", *runtime, *toolkit, SOURCE, "-o", library
    )
    return library
