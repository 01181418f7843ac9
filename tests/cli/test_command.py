"""What holds for every subcommand."""

import os
import subprocess
import sys

COMMAND = [sys.executable, "-m", "vrampool"]


def test_no_subcommand_is_a_failure_that_lists_them():
    result = subprocess.run(COMMAND, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert "doctor" in result.stderr


def test_a_reader_that_has_left_ends_it_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    variables = os.environ | {"PYTHONUNBUFFERED": ""}
    with os.fdopen(writing) as pipe:
        result = subprocess.run(
            [*COMMAND, "top", "--json"], stdout=pipe, stderr=subprocess.PIPE, env=variables
        )
    assert result.returncode == 1
    assert b"BrokenPipe" not in result.stderr
