"""What users stored with a release opens whole, and gives the same batches. `record.py` made these files at c2e5410."""

import json
import shutil
from pathlib import Path

import pytest

from tests.release.cases import CASES, fresh_hashes, resumed_hashes, saved_state

STORED = Path(__file__).with_name("0.1.0")
PINNED = json.loads((STORED / "pinned.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return shutil.copytree(STORED, tmp_path_factory.mktemp("release") / "data", copy_function=shutil.copyfile)


@pytest.mark.parametrize("name", PINNED)
def test_released_shards_give_the_released_batches(folder, name):
    assert fresh_hashes(CASES[name], folder) == PINNED[name]["fresh"]


@pytest.mark.parametrize("name", PINNED)
def test_a_released_state_resumes_bit_for_bit(folder, name):
    assert resumed_hashes(CASES[name], folder, PINNED[name]["state"]) == PINNED[name]["resumed"]


@pytest.mark.parametrize("name", PINNED)
def test_a_state_saved_today_at_the_same_place_resumes_alike(folder, name):
    state = json.loads(json.dumps(saved_state(CASES[name], folder)))
    assert resumed_hashes(CASES[name], folder, state) == PINNED[name]["resumed"]
