"""What a manifest's listing was made from, as the cache keeps it."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from streambatch.corpus.sections import Section, Sections, read_cached, write_sections
from streambatch.formats.arrow import strings
from streambatch.manifests.disk import Look, answer


def save_looks(path: Path, answers: Mapping[Look, int]) -> None:
    columns = {
        "path": strings([os.fsencode(look.path) for look in answers], pa.binary()),
        "question": strings([look.question for look in answers]),
        "answer": np.array(list(answers.values()), np.uint64),
    }
    write_sections(path, Sections({"looks": Section(columns)}, {}))


def still_hold(path: Path) -> bool:
    """Whether every look that was saved there shows today what it showed then."""
    saved = read_cached(path)
    if saved is None:
        return False
    columns = saved.named["looks"].columns
    looks = map(Look, map(os.fsdecode, columns["path"].to_pylist()), columns["question"].to_pylist())
    return all(answer(look) == then for look, then in zip(looks, columns["answer"].tolist(), strict=True))
