"""Opens a table of any kind as rows with named cells."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from streambatch.errors import OptionError
from streambatch.formats.tables import Rows
from streambatch.formats.textfiles import festival_prompts, is_festival, raw_lines
from streambatch.formats.yamlfiles import is_yaml
from streambatch.manifests.tables.documents import open_document
from streambatch.manifests.tables.headers import header_of
from streambatch.manifests.tables.separated import under_header, under_names, without_header
from streambatch.manifests.tables.table import Purpose, Table
from streambatch.storage.files import File

_OPTIONS = re.compile(r"(start|stop):(\d+)")  # In SpeechBrain's `wav_opts`.
_JSON_START = re.compile(r"""\s*(\{\s*($|["}])|\[\s*($|[{\]]|".*[\],]\s*$|\[\s*($|["\d])))""")
_PROMPT_NAMES = ("id", "text")


def is_document(file: File) -> bool:
    """Whether it is JSON, JSON lines or YAML."""
    if file.name.lower().removesuffix(".gz").endswith((".json", ".jsonl")) or is_yaml(file.name):
        return True
    first = next((line for line in raw_lines(file) if line.strip()), "")
    return _JSON_START.match(first) is not None


def _with_options(rows: Callable[[], Rows]) -> Rows:
    for where, row in rows():
        if options := row.get("wav_opts"):
            row |= {f"wav_{name}": number for name, number in _OPTIONS.findall(options)}
        yield where, row


def _prompt_rows(file: File, names: Sequence[str]) -> Rows:
    if len(names) != len(_PROMPT_NAMES):
        raise OptionError(f"{file.name} has an id and a text, but {len(names)} columns are named. Name both.")
    for where, *cells in festival_prompts(file):
        yield where, dict(zip(names, cells, strict=True))


def open_table(file: File, names: Sequence[str], purpose: Purpose, named: Iterable[str] = ()) -> Table:
    """The user has given all columns new `names`, or has `named` some by their own."""
    if is_document(file):
        return open_document(file, names, purpose)
    if is_festival(file):
        return Table(file, partial(_prompt_rows, file, names or _PROMPT_NAMES))
    if names:
        return under_names(file, names, purpose)
    if header := header_of(file, named):
        table = under_header(file, header, purpose)
        return replace(table, rows=partial(_with_options, table.rows))
    return without_header(file)
