"""The files beside a list that have its name and a line for each of its rows, as fairseq and MuST-C keep labels."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from streambatch.errors import ShardError
from streambatch.formats.names import FAIRSEQ_TARGETS
from streambatch.formats.textfiles import aligned_lines
from streambatch.manifests.context import Context
from streambatch.manifests.numerals import AS_TEXT, ValueType, reading_of
from streambatch.manifests.paths import name_of, without_suffix
from streambatch.storage.files import File

_TEXTS = ("wrd", "ltr", "phn", "txt")  # Even if they are all digits.
_LISTS = r"(tsv|csv|jsonl?|ya?ml)(\.gz)?$"  # The list itself, or the same in another form.


class _Labels(NamedTuple):
    file: File
    reading: ValueType


def _labels(path: Path, count: int, taken: Collection[str], context: Context) -> dict[str, _Labels]:
    """By field."""
    report = context.report
    name = without_suffix(path.name.removesuffix(".gz"))
    labels: dict[str, _Labels] = {}
    beside = context.disk.named_in(path.parent, rf"{re.escape(name)}\.(?!{_LISTS})\w+(\.gz)?")
    by_suffix = {name_of(other).rpartition(".")[2]: other for other in beside if context.disk.is_file(other)}
    for suffix, other in sorted(by_suffix.items(), key=lambda item: item[0] not in FAIRSEQ_TARGETS):
        file = context.disk.file(other)
        try:
            values = (value for (value,) in aligned_lines([file], count, str(path)))
        except ShardError as error:
            if suffix in FAIRSEQ_TARGETS:
                raise
            report.fates[other.name] = f"left out: {error}"
            report.notice(f"{other} is left out: {error}")
            continue
        field = FAIRSEQ_TARGETS.get(suffix, suffix)
        if field in labels or field in taken:
            field += "_"
        reading = AS_TEXT if suffix in _TEXTS else reading_of(values, has_list=suffix == "km")
        labels[field] = _Labels(file, reading)
        report.fates[other.name] = f"the field {field!r}: {reading.name}, line by line"
    return labels


def labels_beside(path: Path, count: int, taken: Collection[str], context: Context) -> Iterator[dict[str, Any]]:
    """For each of the list's `count` rows. Its own fields have `taken` some names."""
    labels = _labels(path, count, taken, context)
    for texts in aligned_lines([own.file for own in labels.values()], count, str(path)):
        yield {field: own.reading.parse(text) for (field, own), text in zip(labels.items(), texts, strict=True)}
