"""What the commands share: opening shards as the options say, and printing."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from streambatch.convert.keeping import Keeping
from streambatch.corpus.opening import Found, find_source, open_shards
from streambatch.corpus.source import Source
from streambatch.errors import OptionError, choices
from streambatch.fields.audio import Audio
from streambatch.fields.base import Field
from streambatch.fields.infer import infer_fields
from streambatch.manifests.options import Intake
from streambatch.storage.settings import Storage

if TYPE_CHECKING:
    from streambatch.loading.dataset import BatchDataset


def storage_of(arguments: argparse.Namespace) -> Storage:
    return Storage(arguments.storage_options, root=arguments.root)


def intake_of(arguments: argparse.Namespace) -> Intake:
    if arguments.columns and arguments.renames:
        raise OptionError("--columns names every column, so it needs no --field. Give one of the two.")
    renames = {name: column or None for name, column in arguments.renames}
    if len(renames) < len(set(arguments.renames)):
        raise OptionError("--field gives one name to two columns. Give each its own.")
    intake = Intake.of(arguments.source_format, arguments.root, arguments.split, arguments.columns)
    return replace(intake, renames=renames)


def keeping_of(arguments: argparse.Namespace) -> Keeping:
    pairs = (text.rpartition("=") for text in arguments.dtype)
    dtypes = {name: dtype for name, _, dtype in pairs}
    return Keeping(only=arguments.only, rates=dict(arguments.field_rate), dtypes=dtypes)


def source_of(arguments: argparse.Namespace, shards: str | list[str]) -> Source:
    intake = intake_of(arguments)
    columns = list(intake.columns) or intake.renames or None
    return Source(shards, dots=arguments.dots, columns=columns, split=intake.split, format=arguments.source_format)


def found_of(arguments: argparse.Namespace) -> Found:
    return find_source(source_of(arguments, arguments.shards), storage_of(arguments))


def fields_of(arguments: argparse.Namespace) -> dict[str, Field] | None:
    """The fields that the options ask for, or None if they ask for nothing but what is stored."""
    if not (arguments.fields or arguments.rate or arguments.mono or arguments.fbank):
        return None
    each = arguments.shards if vars(arguments).get("weights") else [arguments.shards]
    opened = [open_shards(source_of(arguments, shards), storage_of(arguments)) for shards in each]
    found = infer_fields([listing for shards in opened for listing in shards.listings])
    audio_first = sorted(found, key=lambda name: not isinstance(found[name], Audio))
    names = arguments.fields.split(",") if arguments.fields else audio_first
    fields = {}
    for name in names:
        if name not in found:
            raise OptionError(f"--fields names {name!r}, which this corpus lacks. {choices(name, found)}")
        fields[name] = found[name]
        if isinstance(found[name], Audio) and arguments.fbank:
            from streambatch.fields.fbank import Fbank

            fields[name] = Fbank(found[name].stored, rate=arguments.rate, bins=arguments.fbank)
        elif isinstance(found[name], Audio):
            fields[name] = Audio(found[name].stored, rate=arguments.rate, channels=1 if arguments.mono else None)
    return fields


def dataset_of(arguments: argparse.Namespace, **options: Any) -> "BatchDataset":
    from streambatch.loading.dataset import BatchDataset

    shards = arguments.shards
    given = vars(arguments)
    if weights := given.get("weights"):
        if len(weights) != len(shards):
            raise OptionError(
                f"--weights has {len(weights)} numbers for {len(shards)} SOURCE arguments. Give one for each."
            )
        pairs = zip(shards, weights, strict=True)
        shards = [replace(source_of(arguments, own), weight=weight, name=own) for own, weight in pairs]
    else:
        shards = source_of(arguments, shards)
    names = ("max_frames", "max_duration", "max_cuts", "chunking", "ordering", "oversize", "seed", "tail")
    settings = {"rank": 0, "world_size": given.get("world_size", 1), "buffer_bytes": given.get("buffer"), **options}
    settings |= {name: given[name] for name in names if given.get(name) is not None}
    return BatchDataset(
        shards, fields_of(arguments), root=arguments.root, storage_options=arguments.storage_options, **settings
    )


def size_text(size: float) -> str:
    unit = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**unit:.{1 if unit else 0}f} {('B', 'kB', 'MB', 'GB', 'TB')[unit]}"


def hours_text(hours: float) -> str:
    if hours >= 1:
        return f"{hours:,.1f} h"
    minutes = hours * 60
    return f"{minutes:.1f} min" if minutes >= 1 else f"{minutes * 60:.1f} s"


def table(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    cells = [[" ".join(str(cell).splitlines()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
