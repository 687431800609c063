"""How an index is stored. No other module knows its sections and columns, which docs/stored.md describes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from streambatch.arrays import Ints
from streambatch.corpus.sections import Section
from streambatch.fields.base import Field
from streambatch.formats.listing import Listing, Members
from streambatch.formats.parquet.extents import extent_from
from streambatch.formats.refs import Copies, Form, Linked, Links, Refs, by_form
from streambatch.storage.checksums import NO_CHECKSUM

_LISTING = "base"

# A stored form also says whether the stored bytes only lead to the value.
_DIRECT = ""
_GZIP = "gzip"
_PATH = "path"  # Only in version 1.


def saved_form(form: Form, via: str = _DIRECT) -> list[Any]:
    return [form.codec, form.dtype, list(form.shape), form.rate, via]


def load_form(saved: Sequence[Any]) -> Form:
    codec, dtype, shape, rate, via = saved
    if via not in (_DIRECT, _GZIP, _PATH):
        raise ValueError(f"it has a form that leads through {via!r}")
    return Form(codec, dtype, tuple(shape), rate)


def _listing_section(listing: Listing) -> Section:
    meta: dict[str, Any] = {"format": listing.format, "stored": listing.kinds}
    if listing.is_table:
        meta |= {"nested": listing.nested, "key": listing.key_column, "groups": listing.groups}
        meta |= {"ours": listing.ours, "rates": listing.rates}
    else:
        meta |= {"counts": listing.counts, "ours": listing.ours, "rates": listing.rates}
        meta |= {"unpacked_size": listing.unpacked_size, "dots": listing.dots, "json": listing.json_names}
    if listing.optional:
        meta["optional"] = listing.optional
    columns = {"key": listing.keys}
    for name, members in listing.members.items():
        columns |= {f"{name}:offset": members.offset, f"{name}:size": members.size, f"{name}:gzip": members.gzip}
        if members.checksum.any():
            columns[f"{name}:checksum"] = members.checksum
    return Section(columns, meta)


def _load_members(columns: Mapping[str, Any], name: str) -> Members:
    size = columns[f"{name}:size"]
    checksum = columns.get(f"{name}:checksum")
    if checksum is None:
        checksum = np.broadcast_to(np.uint64(NO_CHECKSUM), len(size))
    return Members(columns[f"{name}:offset"], size, columns[f"{name}:gzip"], checksum)


def _load_listing(section: Section) -> Listing:
    meta = section.meta
    common = {
        "format": meta["format"],
        "keys": section.columns["key"],
        "kinds": meta["stored"],
        "ours": meta["ours"],
        "rates": meta["rates"],
        "optional": tuple(meta.get("optional", ())),
    }
    if "groups" in meta:
        return Listing(**common, nested=meta["nested"], key_column=meta["key"], groups=meta["groups"])
    return Listing(
        **common,
        members={name: _load_members(section.columns, name) for name in meta["stored"]},
        counts=meta["counts"],
        json_names=meta["json"],
        unpacked_size=meta["unpacked_size"],
        dots=meta.get("dots", None if meta["ours"] else "kept"),  # Version 1 noted none.
    )


def _narrowed(column: Ints) -> Ints:
    return column.astype(np.min_scalar_type(column.max(initial=0)))


def _stored_forms(refs: Refs) -> tuple[list[list[Any]], Ints]:
    """The forms as they are stored, and each example's number among them."""
    numbers = refs.form.astype(np.int32)
    if refs.gzip is None:
        return [saved_form(form) for form in refs.forms], numbers
    distinct: dict[tuple[Form, str], int] = {}
    for row in np.flatnonzero(numbers >= 0).tolist():
        via = _GZIP if refs.gzip[row] else _DIRECT
        numbers[row] = distinct.setdefault((refs.forms[numbers[row]], via), len(distinct))
    return [saved_form(form, via) for form, via in distinct], numbers


def refs_section(refs: Refs) -> Section:
    forms, numbers = _stored_forms(refs)
    columns: dict[str, Any] = {"form": numbers, "length": _narrowed(refs.length)}
    meta: dict[str, Any] = {
        "forms": forms,
        "errors": {str(row): why for row, why in refs.errors.items()},
        "extents": [extent.saved() for extent in refs.extents],
    }
    if refs.copies:
        columns["value"] = refs.copies.column
        meta["json"] = refs.copies.as_json
        if refs.copies.members:
            meta |= {"members": list(refs.copies.members), "kind": refs.copies.kind}
    else:
        columns |= {"offset": _narrowed(refs.offset), "size": _narrowed(refs.size), "skip": _narrowed(refs.skip)}
        if refs.checksum is not None:
            columns["checksum"] = refs.checksum
        if refs.links:
            columns |= {"link": refs.links.texts, "stamp": refs.links.stamps, "seeks": refs.links.seeks.view(np.uint8)}
    return Section(columns, meta | {"found": refs.found})


def _load_links(section: Section) -> Links | None:
    columns = section.columns
    if "link" in columns:
        return Links(columns["link"], columns["stamp"], columns["seeks"].astype(bool))
    paths = section.meta.get("paths", {})  # As version 1 has them.
    return Links.of({int(row): Linked(path, 0) for row, path in paths.items()}, len(columns["form"]))


def load_refs(section: Section) -> Refs:
    columns = section.columns
    meta = section.meta
    form = columns["form"]
    copies = None
    if "value" in columns:
        copies = Copies(columns["value"], meta["json"], tuple(meta.get("members", ())), meta.get("kind"))
        columns = {**columns, **dict.fromkeys(("offset", "size", "skip"), np.broadcast_to(np.uint8(0), len(form)))}
    zipped = [saved[-1] == _GZIP for saved in meta["forms"]]
    return Refs(
        forms=list(map(load_form, meta["forms"])),
        form=form,
        length=columns["length"],
        offset=columns["offset"],
        size=columns["size"],
        skip=columns["skip"],
        checksum=columns.get("checksum"),
        gzip=by_form(zipped, form, False) if any(zipped) else None,
        errors={int(row): why for row, why in meta["errors"].items()},
        links=_load_links(section),
        extents=list(map(extent_from, meta["extents"])),
        copies=copies,
        found=meta["found"],
    )


def _name_of(field: Field) -> str:
    """Fields that measure a stored value alike share a section. Those that run a user's code share unmeasured refs."""
    name = f"{field.inputs.family}:{field.stored}"
    return f"stored {name}" if field.runs_own_code else name


@dataclass(frozen=True)
class IndexFile:
    """What a file holds of one shard's index: its listing, and the refs of some fields. Either may be lacking."""

    sections: dict[str, Section] = field(default_factory=dict)

    @staticmethod
    def of(listing: Listing) -> "IndexFile":
        return IndexFile({_LISTING: _listing_section(listing)})

    def __or__(self, other: "IndexFile") -> "IndexFile":
        return IndexFile(self.sections | other.sections)

    def __sub__(self, other: "IndexFile") -> "IndexFile":
        return IndexFile({name: section for name, section in self.sections.items() if name not in other.sections})

    def holds(self, fields: Iterable[Field] = ()) -> bool:
        """Whether it has the listing, and the refs of these fields."""
        return _LISTING in self.sections and all(_name_of(field) in self.sections for field in fields)

    @cached_property
    def listing(self) -> Listing:
        return _load_listing(self.sections[_LISTING])

    @property
    def names_files(self) -> bool:
        """Whether some value lies in a file of its own."""
        return any("link" in section.columns for section in self.sections.values())

    def refs(self, field: Field) -> Refs:
        return load_refs(self.sections[_name_of(field)])

    def all_refs(self, family: str | None = None) -> Iterator[Refs]:
        """Those of all fields, or of one family."""
        named = {section: name for name, section in self.sections.items() if name != _LISTING}
        return (load_refs(section) for section, name in named.items() if family in (None, name.partition(":")[0]))

    def with_refs(self, refs: Refs, fields: Iterable[Field]) -> "IndexFile":
        """These fields share the refs, which costs each only its name."""
        section = refs_section(refs)
        names = [name for name in map(_name_of, fields) if name not in self.sections]
        return self | IndexFile(dict.fromkeys(names, section))
