"""Indexes of format version 1. One that may be wrong is not used: the shard is indexed again, with the same keys."""

import numpy as np

from streambatch.fields.base import part_forms
from streambatch.fields.codecs import FLAC
from streambatch.formats.part import Part
from streambatch.formats.tar.headers import BLOCK, END_BYTES
from streambatch.storage.files import File

_RECORD_BYTES = 2 * BLOCK  # The record at the start of our tars, unless it lists very many rates.


def shard_time(index: File) -> str | None:
    """The index file itself was given its shard's time."""
    return None if index.remote else index.version


def _lists_every_member(base: Part, size: int) -> bool:
    """Examples with keys such as `notice` were passed over. False also if long names take room of their own."""
    sizes = np.concatenate([np.zeros(0, np.int64), *(base[f"{name}:size"] for name in base.meta["stored"])])
    blocks = 1 + -(-sizes[sizes >= 0] // BLOCK)
    return _RECORD_BYTES + int(blocks.sum()) * BLOCK + END_BYTES == size


def _measures_audio_rightly(part: Part) -> bool:
    """Joined and oddly laid out files were mismeasured. Only in FLAC does decoding always notice that."""
    return all(form.codec == FLAC for form in part_forms(part))


def is_right(parts: dict[str, Part], size: int) -> bool:
    """Whether the index holds what today's would. In other programs' shards, no index shows what was misread."""
    base = parts["base"]
    if not base.meta["ours"] or "number" in base.meta["stored"].values():  # Numbers lost their leading zeros.
        return False
    if base.meta["format"] == "tar" and not _lists_every_member(base, size):
        return False
    return all(_measures_audio_rightly(part) for name, part in parts.items() if name.startswith("audio:"))
