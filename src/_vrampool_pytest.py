"""pytest loads this wherever vrampool is installed.

It lies outside the package, so that only a test that uses the fixture imports vrampool and NumPy.
"""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from vrampool import _core

_ORIGINS: "pytest.StashKey[_core.Origins]" = pytest.StashKey()


@pytest.fixture
def vrampool_no_leaks(request: pytest.FixtureRequest) -> None:
    """Fails the test if it leaves a block behind."""
    from vrampool._core import Origins

    request.node.stash[_ORIGINS] = Origins()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    # A failure's traceback keeps the test's arrays alive, which is no leak of the test's.
    if not (yield).get_result().passed and _ORIGINS in item.stash:
        del item.stash[_ORIGINS]


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_teardown(item: Any) -> Generator[None, Any, None]:
    """Checks after every other fixture's teardown, whatever their order."""
    outcome = yield
    if (origins := item.stash.get(_ORIGINS, None)) is None:
        return
    from vrampool._debug.leaks import finish_check

    item.funcargs = dict.fromkeys(item.funcargs)  # pytest would keep the fixtures' values a little longer
    if (leaks := finish_check(origins)) and outcome.excinfo is None:
        outcome.force_exception(pytest.fail.Exception(leaks, pytrace=False))
