"""The tar members that small values were copied from.

Text and metadata are served from the index. A sealed shard is known by its ends, so only their checksums show an edit
in place.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from streambatch.corpus.values import Pick, Values
from streambatch.formats.refs import NO_FORM, Refs
from streambatch.storage.checksums import NO_CHECKSUM
from streambatch.storage.held import HeldFile


def _members(pick: Pick, names: tuple[str, ...]) -> Pick:
    """Those of the examples whose member has a checksum, with refs to that member."""
    members = pick.index.shard.listing.members_of(names)
    unplaced = Refs.unplaced([NO_FORM], np.broadcast_to(np.int8(0), len(pick.index)))
    refs = replace(unplaced, offset=members.offset, size=members.size, checksum=members.checksum)
    checked = members.checksum[pick.rows] != NO_CHECKSUM
    return replace(pick, refs=refs, rows=pick.rows[checked], places=pick.places[checked])


def originals(picks: Iterable[Pick], count: int, *, remote_too: bool) -> list[Values]:
    """The members behind these examples' copied values. Many fields may lie in one member."""
    by_names: dict[tuple[str, ...], dict[int, Pick]] = defaultdict(dict)
    for pick in picks:
        shard = pick.index.shard
        names = pick.refs.copies.members if pick.refs.copies else ()
        was_just_copied = isinstance(shard.file, HeldFile)
        if not names or shard.listing.is_table or not shard.storage.verify or was_just_copied:
            continue
        if shard.data.remote and not remote_too:
            continue
        # A shard may come twice in a mix, but a place lies in one shard only.
        if (first := int(pick.places[0])) not in by_names[names]:
            by_names[names][first] = _members(pick, names)
    checked = ([pick for pick in found.values() if len(pick.rows)] for found in by_names.values())
    return [Values(found, count) for found in checked if found]
