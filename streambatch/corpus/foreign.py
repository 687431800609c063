"""Opens the other corpora that partners come from."""

import copy
from collections import defaultdict
from collections.abc import Mapping

from streambatch.corpus.corpus import Corpus, open_sources
from streambatch.corpus.members import as_source, members_of
from streambatch.corpus.partner import Partner
from streambatch.corpus.selection import Selection
from streambatch.corpus.summary import BlockSize
from streambatch.errors import OptionError
from streambatch.fields.base import Field
from streambatch.fields.inputs import is_foreign, with_inputs
from streambatch.storage.settings import Storage


def _as_its_own(field: Field) -> Field:
    own = copy.copy(field)
    own.partner = None
    return own


def open_partner(partner: Partner, fields: Mapping[str, Field], storage: Storage, selection: Selection) -> Corpus:
    """Of the `selection`, only what it says about unreadable examples counts."""
    sources, tree = members_of(as_source(partner.shards))
    if tree.is_mix or any(source.transforms for source in sources):
        raise OptionError("A partner is drawn evenly and as it is stored, so its Sources take no weight or transforms.")
    opened = open_sources(sources, {name: _as_its_own(field) for name, field in fields.items()}, storage, BlockSize())
    return Corpus(opened, Selection(where=partner.where, skip=selection.skip, max_error_rate=selection.max_error_rate))


def refuse_lost(partner: Partner) -> None:
    if not partner.is_whole:
        raise OptionError(
            f"{partner} lost its where= when it was pickled. Make it in this process, or name the function."
        )


def open_foreign(fields: Mapping[str, Field], storage: Storage, selection: Selection) -> dict[Partner, Corpus]:
    by_partner: dict[Partner, dict[str, Field]] = defaultdict(dict)
    for name, field in with_inputs(fields).items():
        if field.partner is not None:
            refuse_lost(field.partner)
        if is_foreign(field):
            by_partner[field.partner][name] = field
    return {partner: open_partner(partner, own, storage, selection) for partner, own in by_partner.items()}
