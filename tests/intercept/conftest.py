import pytest
from support import stand_in


@pytest.fixture(scope="session")
def driver_folder(tmp_path_factory):
    return stand_in.built_once(tmp_path_factory, "stand_in", stand_in.build_stand_in)


@pytest.fixture(scope="session")
def on_stand_in(driver_folder):
    """The environment variables of a process that runs on the stand-in driver."""
    return stand_in.variables_for(driver_folder)
