"""A short run of stress.py."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.launching import needs


@needs("jax")
@pytest.mark.alone
def test_eight_threads_near_the_limit_see_no_wrong_word_and_never_run_out():
    script = Path(__file__).with_name("stress.py")
    result = subprocess.run([sys.executable, script, "10"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    findings = json.loads(result.stdout)
    assert findings["wrong_words"] == 0
    assert min(findings["blocks"], findings["blocks_beside_endless_stream"], findings["sleeps"]) > 0
    assert findings["limit_over_peak"] < 1.06
    # Each sleep drops the cached aliases, so the heap swings above its floor.
    assert min(findings["heap_mib"][6:]) - min(findings["heap_mib"][2:6]) < 16
