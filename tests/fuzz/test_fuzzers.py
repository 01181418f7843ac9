"""A short run of each fuzzer, on the same inputs every time."""

from pathlib import Path

import pytest
from support import run_python


@pytest.mark.parametrize(
    ("fuzzer", "inputs", "some_outcomes"),
    [
        ("size_parser", 10_000, ["accepted", "over 100%", "larger than any address space"]),
        ("trace_reader", 100, ["read", "refused", "too much to replay"]),
    ],
)
def test_a_fuzzer_finds_nothing(fuzzer, inputs, some_outcomes):
    result = run_python(f"""
        import itertools, sys
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        from {fuzzer} import outcomes
        print(*set(itertools.islice(outcomes(0), {inputs})), sep="\\n")
    """)
    assert set(some_outcomes) <= set(result.stdout.splitlines())
