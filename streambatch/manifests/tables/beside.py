"""Adds to a list of segments the texts that MuST-C and IWSLT keep beside it, in a file for each language."""

from dataclasses import replace
from pathlib import Path

from streambatch.formats.names import TEXT_NAMES
from streambatch.formats.tables import Rows, plain_name
from streambatch.manifests.context import Context
from streambatch.manifests.lined import labels_beside
from streambatch.manifests.tables.table import Table


def with_labels_beside(table: Table, path: Path, context: Context) -> Table:
    """A table with a text of its own stays as it is."""
    columns: set[str] = set()
    count = 0
    for _, row in table.rows():
        if any(plain_name(name) in TEXT_NAMES for name in row.keys() - columns):
            return table
        columns.update(row)
        count += 1

    def rows() -> Rows:
        labels = labels_beside(path, count, columns, context)
        for (where, row), own in zip(table.rows(), labels, strict=True):
            yield where, row | own

    return replace(table, rows=rows)
