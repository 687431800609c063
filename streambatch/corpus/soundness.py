"""Checks that an index from outside the cache is laid out as its readers rely on.

Its checksum shows damage. This shows an index that another program has written or edited.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from streambatch.arrays import Ints
from streambatch.corpus.indexfile import IndexFile
from streambatch.formats.arrow import present
from streambatch.formats.listing import OUTSIDE, Listing
from streambatch.formats.refs import BROKEN, RAW, Copies, Form, Links, Refs, by_form
from streambatch.storage import bounds
from streambatch.storage.bounds import is_count
from streambatch.storage.checksums import NO_CHECKSUM

_MISLAID = (LookupError, TypeError, AttributeError, SyntaxError, OverflowError, pa.ArrowException)


def require(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(f"its {what} is missing or wrong")


def is_text(value: Any) -> bool:
    return type(value) is str


def _is_rate(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < bounds.OFFSET


def _is_dict_of(test: Callable[[Any], bool], value: Any) -> bool:
    return type(value) is dict and all(map(test, value.values()))


def _is_form(form: Form) -> bool:
    if not is_text(form.codec) or not is_text(form.dtype) or not _is_rate(form.rate):
        return False
    is_numeric = np.dtype(form.dtype).kind in "biufc" if form.dtype else form.codec != RAW
    return is_numeric and all(map(is_count, form.shape)) and math.prod(form.shape) <= bounds.MEMBER_BYTES


def _numbers(column: Any, name: str, count: int, low: int, high: int) -> Ints:
    is_whole = isinstance(column, np.ndarray) and column.dtype.kind in "iu" and len(column) == count
    require(is_whole and (not count or low <= int(column.min()) <= int(column.max()) <= high), f"column {name!r}")
    numbers: Ints = column.astype(np.int64)
    return numbers


def _check_checksums(column: Any, count: int) -> None:
    require(isinstance(column, np.ndarray) and column.dtype == np.uint64 and len(column) == count, "checksum column")


def _check_members(listing: Listing, size: int) -> None:
    require(_is_dict_of(is_count, listing.counts) and listing.counts.keys() == listing.kinds.keys(), "'counts'")
    require(_is_dict_of(is_text, listing.json_names), "'json'")
    require(listing.dots is None or is_text(listing.dots), "'dots'")
    count = len(listing)
    for name, members in listing.members.items():
        start = _numbers(members.offset, f"{name}:offset", count, OUTSIDE, size)
        length = _numbers(members.size, f"{name}:size", count, OUTSIDE, size)
        _numbers(members.gzip, f"{name}:gzip", count, OUTSIDE, 1)
        _check_checksums(members.checksum, count)
        inside = (start >= 0) & (length >= 0) & (start + length <= size)
        require(inside[members.checksum != NO_CHECKSUM].all(), f"column '{name}:checksum'")


def _check_listing(listing: Listing, size: int) -> None:
    require(is_text(listing.format), "'format'")
    require(isinstance(listing.keys, pa.LargeStringArray), "column 'key'")
    listing.keys.validate(full=True)
    require(_is_dict_of(is_text, listing.kinds), "'stored'")
    require(type(listing.ours) is bool, "'ours'")
    require(_is_dict_of(_is_rate, listing.rates), "'rates'")
    require(all(map(is_text, listing.optional)), "'optional'")
    if listing.groups is None:
        _check_members(listing, size)
        return
    require(_is_dict_of(is_text, listing.nested), "'nested'")
    require(listing.key_column is None or is_text(listing.key_column), "'key'")
    require(all(map(is_count, listing.groups)) and sum(listing.groups) == len(listing), "'groups'")


def _check_copies(refs: Refs, copies: Copies, listing: Listing) -> None:
    kind = pa.LargeStringArray if copies.as_json else pa.Array
    require(isinstance(copies.column, kind) and len(copies.column) == len(listing), "column 'value'")
    copies.column.validate(full=True)
    require(type(copies.as_json) is bool, "'json'")
    require(all(form.codec != RAW for form in refs.forms) and refs.gzip is None and not refs.links, "'forms'")
    require(set(copies.members) <= {*listing.kinds, *listing.nested}, "'members'")


def _check_links(links: Links, count: int) -> None:
    """Only the cache may hold links that are more than a path."""
    require(isinstance(links.texts, pa.LargeStringArray) and len(links.texts) == count, "column 'link'")
    links.texts.validate(full=True)
    require(all(text is None or text.startswith("/") for text in links.texts.to_pylist()), "column 'link'")
    _check_checksums(links.stamps, count)
    require(len(links.seeks) == count, "column 'seeks'")


def _check_refs(refs: Refs, listing: Listing, file_size: int) -> None:
    count = len(listing)
    require(all(map(_is_form, refs.forms)), "'forms'")
    require(_is_dict_of(is_text, refs.errors), "'errors'")
    require(type(refs.found) is bool, "'found'")
    require(all(extent.is_sound(file_size) for extent in refs.extents), "'extents'")
    require(listing.is_table or not refs.extents, "'extents'")
    form = _numbers(refs.form, "form", count, BROKEN, len(refs.forms) - 1)
    length = _numbers(refs.length, "length", count, 0, bounds.FRAMES)
    decoded = length * by_form([float(own.frame_bytes) for own in refs.forms], form, 0)
    require((decoded <= bounds.MEMBER_BYTES).all(), "column 'length'")
    if refs.copies:
        _check_copies(refs, refs.copies, listing)
        return
    if refs.checksum is not None:
        _check_checksums(refs.checksum, count)
    offset = _numbers(refs.offset, "offset", count, 0, bounds.OFFSET)
    size = _numbers(refs.size, "size", count, 0, bounds.MEMBER_BYTES)
    skip = _numbers(refs.skip, "skip", count, 0, bounds.OFFSET)
    inside = form >= 0
    if refs.links:
        _check_links(refs.links, count)
        inside &= ~present(refs.links.texts)
    end = max([file_size, *(extent.end for extent in refs.extents)])
    require((offset + size <= end)[inside].all(), "column 'size'")
    raw = by_form([own.codec == RAW for own in refs.forms], form, False)
    if refs.gzip is not None:
        raw &= ~refs.gzip
    require((skip + decoded <= size)[raw].all(), "column 'length'")


def check_index(index: IndexFile, file_size: int) -> None:
    """Raises ValueError with the reason."""
    try:
        listing = index.listing
        require(listing.unpacked_size is None or is_count(listing.unpacked_size), "'unpacked_size'")
        size = listing.unpacked_size or file_size
        _check_listing(listing, size)
        for refs in index.all_refs():
            _check_refs(refs, listing, size)
    except _MISLAID as error:
        raise ValueError(f"it is not laid out as an index: {error!r}") from None
