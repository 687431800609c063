import json
import multiprocessing
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.corpora import SHARED

# Libraries under test must not call out: these stop download counters and the search for cloud credentials.
os.environ.update(HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1", AWS_EC2_METADATA_DISABLED="true")
os.environ.setdefault("HF_HUB_OFFLINE", "1")

# From Python 3.14 the default is forkserver, which takes seconds for each worker. It and spawn have their own tests.
multiprocessing.set_start_method("fork", force=True)

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.register_profile(
    "long", deadline=None, database=None, max_examples=1500, suppress_health_check=list(HealthCheck)
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory) -> Path:
    folder = tmp_path_factory.mktemp("cache")
    os.environ.update(STREAMBATCH_CACHE=str(folder))
    return folder


@pytest.fixture(scope="session")
def shared() -> Path:
    """The folder of real samples and recorded cases that may lie beside the checkout."""
    if not SHARED.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{SHARED} is missing")
    return SHARED


@pytest.fixture(scope="session")
def samples(shared) -> Path:
    return shared / "samples"


def pytest_generate_tests(metafunc):
    """A test marked `cases(file, keep)` runs once for each case of that shared file that `keep` accepts."""
    if mark := metafunc.definition.get_closest_marker("cases"):
        name, keep = mark.args
        if not SHARED.is_dir() and not os.environ.get("CI"):
            metafunc.parametrize("case", [pytest.param(None, marks=pytest.mark.skip(f"{SHARED} is missing"))])
            return
        recorded = json.loads((SHARED / name).read_text())
        found = [case for case in (recorded["cases"] if isinstance(recorded, dict) else recorded) if keep(case)]
        assert found, f"no case of {name} is kept"
        metafunc.parametrize("case", found, ids=[case["id"] for case in found])
