import contextlib

import pytest

from tests.promises.pool import write_pool
from tests.thresholds import LOW_THRESHOLDS, lowered


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    return write_pool(tmp_path_factory.mktemp("pool"))


@pytest.fixture
def lower(monkeypatch, tmp_path):
    """A function that lowers the named thresholds, or all of them, in every module that holds them."""

    def lower(*names):
        monkeypatch.setenv("STREAMBATCH_CACHE", str(tmp_path / "cache"))  # What is cached depends on them.
        stack.enter_context(lowered({name: LOW_THRESHOLDS[name] for name in names or LOW_THRESHOLDS}))

    with contextlib.ExitStack() as stack:
        yield lower


@pytest.fixture(params=["usual", "low"])
def thresholds(request, lower):
    """Runs a test twice: as small corpora are handled, and as large ones are."""
    if request.param == "low":
        lower()
    return request.param
