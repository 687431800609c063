"""What a manifest's listing was made from, as the cache keeps it."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from streambatch.corpus.sections import Section, Sections, read_cached, write_sections
from streambatch.formats.arrow import strings
from streambatch.manifests.disk import Inquiry, answer


def save_inquiries(path: Path, answers: Mapping[Inquiry, int]) -> None:
    columns = {
        "path": strings([os.fsencode(inquiry.path) for inquiry in answers], pa.binary()),
        "question": strings([inquiry.question for inquiry in answers]),
        "answer": np.array(list(answers.values()), np.uint64),
    }
    write_sections(path, Sections({"inquiries": Section(columns)}, {}))


def still_hold(path: Path) -> bool:
    """Whether every inquiry that was saved there shows today what it showed then."""
    saved = read_cached(path)
    if saved is None:
        return False
    columns = saved.named["inquiries"].columns
    inquiries = map(Inquiry, map(os.fsdecode, columns["path"].to_pylist()), columns["question"].to_pylist())
    return all(answer(inquiry) == then for inquiry, then in zip(inquiries, columns["answer"].tolist(), strict=True))
