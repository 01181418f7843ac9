"""The suite that the simulated device passes, on real pages."""

import pytest
from support.sleep_suite import *  # noqa: F403

pytestmark = pytest.mark.new_process
