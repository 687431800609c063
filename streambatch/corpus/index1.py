"""Indexes of format version 1. One that may be wrong is not used: the shard is indexed again, with the same keys."""

import numpy as np

from streambatch.corpus.indexfile import IndexFile
from streambatch.fields.audio import Audio
from streambatch.fields.codecs import FLAC
from streambatch.formats.listing import Listing
from streambatch.formats.tar.headers import BLOCK, END_BYTES
from streambatch.storage.files import File

_RECORD_BYTES = 2 * BLOCK  # The record at the start of our tars, unless it lists very many rates.


def shard_time(index: File) -> str | None:
    """The index file itself was given its shard's time."""
    return None if index.remote else index.version


def _lists_every_member(listing: Listing, size: int) -> bool:
    """Examples with keys such as `notice` were passed over. False also if long names take room of their own."""
    sizes = np.concatenate([np.zeros(0, np.int64), *(members.size for members in listing.members.values())])
    blocks = 1 + -(-sizes[sizes >= 0] // BLOCK)
    return _RECORD_BYTES + int(blocks.sum()) * BLOCK + END_BYTES == size


def is_right(index: IndexFile, size: int) -> bool:
    """Whether the index holds what today's would. In other programs' shards, no index shows what was misread."""
    listing = index.listing
    if not listing.ours or "number" in listing.kinds.values():  # Numbers lost their leading zeros.
        return False
    if not listing.is_table and not _lists_every_member(listing, size):
        return False
    # Joined and oddly laid out files were mismeasured. Only in FLAC does decoding always notice that.
    return all(form.codec == FLAC for refs in index.all_refs(Audio.inputs.family) for form in refs.forms)
