"""Matches the recordings of a timed side file to the source's examples."""

from collections.abc import Collection, Iterable, Iterator

from streambatch.corpus.manifest import ManifestShards
from streambatch.corpus.matching import no_key_matches
from streambatch.corpus.sidefiles.request import Request
from streambatch.errors import OptionError
from streambatch.manifests.entry import Entry
from streambatch.manifests.links.cuts import Cut
from streambatch.manifests.paths import stem


def _refuse_parts(recordings: Collection[str], request: Request) -> None:
    """A recording's times suit only an example that goes by its name, and starts where it does."""
    main = request.main
    if not isinstance(main.shards, ManifestShards):
        return
    for key, link in zip(main.keys, main.shards.audio_links(), strict=False):
        if link is None or not link.files:
            continue
        recording = stem(link.files[0])
        starts_late = isinstance(link, Cut) and link.span.start > 0
        is_unsuited = starts_late if key == recording else key not in recordings
        if recording in recordings and is_unsuited:
            raise OptionError(
                f"{request.title} has times for the recording {recording!r}, but the example {key!r} of "
                f"{main.shards.name} is a part of it or has another name. List each recording whole, once and by its "
                "name, and cut it with chunking= or crop=. Or give each example its own lines, under an id of its own."
            )


def for_all_examples(entries: Iterable[Entry], field: str, request: Request) -> Iterator[Entry]:
    """A recording in which nothing happens has no line, and gets an empty list."""
    main = request.main
    recordings: dict[str, None] = {}
    for entry in entries:
        recordings[entry.key] = None
        if entry.key in main.numbers:
            yield entry
    _refuse_parts(recordings, request)
    silent = [key for key in main.numbers if key not in recordings]
    unknown = next((name for name in recordings if name not in main.numbers), None)
    if len(silent) == len(main.numbers):
        raise no_key_matches(main.shards.name, main.keys[0], request.title, unknown)
    if silent and unknown:
        request.report.notice(
            f"{request.title} has no line for {len(silent):,} example(s), such as {silent[0]!r}, so they get "
            f"[]. It has lines for other recordings, such as {unknown!r}: check that names are spelt alike."
        )
    yield from (Entry(key, request.title, {field: []}) for key in silent)
