"""What an index settles for all examples at once, a stream settles on its first ones, and holds the others to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from streambatch.corpus.corpus import Corpus, Precedent
from streambatch.corpus.held import HeldShards
from streambatch.corpus.joined import Joined
from streambatch.corpus.source import Source
from streambatch.corpus.summary import BlockSize
from streambatch.errors import OptionError
from streambatch.fields.audio import Audio
from streambatch.fields.base import Field, described
from streambatch.fields.binding import column_of
from streambatch.formats.listing import Listing
from streambatch.formats.refs import Form
from streambatch.formats.shard import Record
from streambatch.loading.config import Applied, Config
from streambatch.loading.stream.feed import Lap
from streambatch.loading.stream.peers import AudioCast
from streambatch.loading.stream.shards import ShardStream
from streambatch.plan.rolling import ONE_BLOCK

_ONE_BLOCK = BlockSize(ONE_BLOCK)


@dataclass(frozen=True)
class Settled:
    fields: Mapping[str, Field]
    precedent: Precedent
    applied: Applied | None  # None until `where` has kept an example.


def _recast(fields: Mapping[str, Field], listing: Listing, casts: Mapping[str, AudioCast]) -> dict[str, Field]:
    """The fields, with the rate and channels that the stream's audio was cast to wherever they give none."""
    recast = dict(fields)
    for name, field in fields.items():
        column = column_of(field, listing)
        if isinstance(field, Audio) and column and column.names[0] in casts:
            recast[name] = casts[column.names[0]].fill(field)
    return recast


def _joined(records: Sequence[Record], lap: Lap, config: Config, settled: Settled | None) -> Joined:
    infers = config.fields is None
    shards = HeldShards(records, config.storage, lap.shards, infers=infers, is_settled=settled is not None)
    source = Source((), key=lap.key)
    joined = Joined(source, shards, settled.fields if settled else config.fields, _ONE_BLOCK)
    if lap.shards and infers:
        lap.shards.refuse_new_fields(records, shards.shards, joined.fields)
    if lap.casts and not settled:
        fields = Corpus([joined], None).fields  # With the lead first.
        return Joined(source, shards, _recast(fields, shards.listings[0], lap.casts), _ONE_BLOCK)
    return joined


def _refuse_other_outputs(corpus: Corpus, applied: Applied, config: Config) -> None:
    for axis in applied.recipe.axes:
        field = corpus.sequences[axis.name]
        first = applied.outputs[axis.name]
        for form, example in corpus.outputs(axis.name).items():
            own_axis = field.axis(axis.name, form)
            if not first.dtype and own_axis.hop == axis.hop and not applied.recipe.grid:
                continue  # An optional field that shows only now, on whose rate nothing was planned.
            if config.selection.group_by is None and own_axis.rate != axis.rate:
                raise OptionError(
                    f"{corpus.describe(example)} has {axis.name!r} at another rate ({form.rate:g}) than the start of "
                    f"the stream. Give the field a rate, as in sb.{type(field).__name__}(..., rate=16000), "
                    "or read shards with an index."
                )
            if first.dtype and form != first and not config.keeps_forms_apart:
                raise OptionError(
                    f"{corpus.describe(example)} has {described(form)} in {axis.name!r}, but the start of the stream "
                    f"has {described(first)}. {field.mismatch(first, form)}"
                )


def _applied(corpus: Corpus, config: Config, earlier: Applied | None) -> Applied | None:
    if earlier is None:
        (kept,) = corpus.kept
        return config.applied_to(corpus) if kept.mask is None or kept.mask.any() else None
    corpus.axes(apart=True)  # Refuses what no batch could hold.
    _refuse_other_outputs(corpus, earlier, config)
    # An optional field may show its form only now.
    outputs: dict[str, Form] = {
        name: form if form.dtype else next(iter(corpus.outputs(name)), form) for name, form in earlier.outputs.items()
    }
    return earlier._replace(outputs=outputs)


def opened(records: Sequence[Record], lap: Lap, config: Config, settled: Settled | None) -> tuple[Corpus, Settled]:
    """Some records as a corpus, and what is settled after them."""
    # That rate holds for all that was read so far, not for each window.
    selection = replace(config.selection, max_error_rate=1)
    corpus = Corpus([_joined(records, lap, config, settled)], selection, settled.precedent if settled else None)
    applied = _applied(corpus, config, settled.applied if settled else None)
    return corpus, Settled(corpus.fields, corpus.precedent, applied)


def settled_by_sample(shards: ShardStream, key: str | None, config: Config) -> Settled | None:
    """The starts of a few shards settle it for all readers alike. None if they are empty."""
    records = shards.heads()
    return opened(records, Lap(iter(()), key, shards), config, None)[1] if records else None
