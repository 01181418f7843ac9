"""The suite that the simulated device passes, on real pages."""

import pytest
from support.suites.sleep import *  # noqa: F403

pytestmark = pytest.mark.new_process
