"""Notices when the manifests in a folder are versions of one another, which an epoch would serve twice."""

import itertools
import os
from contextlib import closing
from typing import Self

from streambatch.errors import OptionError
from streambatch.manifests.lhotse.cuts import Manifest, channel_set, sounding
from streambatch.manifests.lhotse.linker import Linker
from streambatch.manifests.lookup import temporary_database

_TOUCHING = 0.01  # Seconds by which neighbours may overlap.


def _origin(cut: Manifest, linker: Linker) -> str | None:
    """What a cut is a part of. Recordings are known by their files, since a transform changes their ids."""
    if recording := cut.get("recording"):
        channels = channel_set(cut["channel"])
        source = next(source for source in recording["sources"] if channels & set(source["channels"]))
        place = os.path.normpath(linker.path(source["source"])) if source["type"] == "file" else source["source"]
        return f"{place or recording['id']} (channel {min(channels)})"
    return next((str(own["recording_id"]) for own in cut.get("supervisions") or ()), None)


class Doubles:
    def __init__(self) -> None:
        self._database = temporary_database("CREATE TABLE t (origin, start, stop, series, place)")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()

    def note(self, cut: Manifest, linker: Linker, series: str, where: str) -> None:
        try:
            first = sounding(cut)[0].cut
            start = float(first["start"])
            row = (_origin(first, linker), start, start + first["duration"], series, where)
        except (LookupError, TypeError, ValueError, StopIteration):  # It is padding, or is reported as damaged.
            return
        self._database.execute("INSERT INTO t VALUES (?, ?, ?, ?, ?)", row)

    def refuse_any(self) -> None:
        with closing(self._database.execute("SELECT * FROM t WHERE origin NOT NULL ORDER BY origin, start")) as rows:
            for origin, cuts in itertools.groupby(rows, lambda row: row[0]):
                latest: dict[str, tuple[float, str]] = {}  # By series: the last end so far, and its line.
                for _, start, stop, series, where in cuts:
                    for other, (end, other_where) in latest.items():
                        if other != series and start < end - _TOUCHING:
                            raise OptionError(
                                f"{other_where} and {where} hold the same part of {origin}, so an epoch would serve "
                                "it twice. Name the manifest that you want. A glob or a list is taken as given."
                            )
                    latest[series] = max(latest.get(series, (stop, where)), (stop, where))
