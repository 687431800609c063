"""Names the columns of a table that has no header, where its rows leave one reading."""

import re
from collections.abc import Callable

from streambatch.errors import OptionError
from streambatch.manifests.tables.profile import Profile

_LANGUAGE = re.compile(r"[a-z]{2}([-_][a-z]{2,4})?", re.IGNORECASE)
_LONGEST_LABEL = 64
_TELLING_ROWS = 4  # With fewer, two texts may share no word by chance.


def _written(profile: Profile, name: str) -> list[str]:
    """The cells of JSON may be numbers."""
    return list(map(str, profile.cells_of(name)))


def _is_label(profile: Profile, name: str) -> bool:
    """Whether its cells are single words or numbers. Scripts such as Chinese write sentences without spaces."""
    cells = _written(profile, name)
    are_words = all(len(cell) <= _LONGEST_LABEL and cell.isascii() and cell[-1] not in ".?!" for cell in cells)
    return bool(cells) and are_words and not profile.columns[name].spaced


def _is_text(profile: Profile, name: str) -> bool:
    column = profile.columns[name]
    return not (_is_label(profile, name) or column.names_clips or column.nested or name in profile.numeric)


def _counts_rows(profile: Profile, name: str) -> bool:
    """As the first column does that R and pandas write."""
    firsts = list(map(str, profile.columns[name].firsts))
    counts = ([str(start + number) for number in range(len(firsts))] for start in (0, 1))
    return name == "0" and len(firsts) > 1 and firsts in counts


def _is_speaker(profile: Profile, name: str) -> bool:
    column = profile.columns[name]
    is_language = all(map(_LANGUAGE.fullmatch, _written(profile, name)))
    is_measure = name in profile.numeric and column.has_fractions
    is_other = is_language or is_measure or column.files or column.nested or _counts_rows(profile, name)
    return _is_label(profile, name) and not is_other


def _are_one_text(profile: Profile, written: str, spoken: str) -> bool:
    """LJSpeech has each text twice: as it was written, and with numbers spelt out."""
    if not _is_text(profile, written) or _is_label(profile, spoken):
        return False
    pairs = [(str(row.cells.get(written) or ""), str(row.cells.get(spoken) or "")) for row in profile.sample]
    shared = sum(not other or not set(one.lower().split()).isdisjoint(other.lower().split()) for one, other in pairs)
    return len(pairs) < _TELLING_ROWS or 2 * shared >= len(pairs)


def _labels(profile: Profile, others: list[str], *, after_id: bool) -> list[str] | None:
    if len(others) == 1:
        (only,) = others
        is_id = only == "0" and _is_label(profile, only)  # Or a speaker.
        column = profile.columns[only]
        is_unclear = is_id or only in profile.numeric or column.names_clips or column.nested
        return None if is_unclear else ["text"]
    if len(others) != 2:
        return None if others else []
    first, second = others
    if after_id and _are_one_text(profile, first, second):
        return ["raw_text", "text"]
    if _is_speaker(profile, first) and (_is_text(profile, second) or _numbers_words(profile, first, second)):
        return ["speaker", "text"]
    if _is_speaker(profile, second) and (_is_text(profile, first) or _numbers_words(profile, second, first)):
        return ["text", "speaker"]
    return None


def _numbers_words(profile: Profile, numbers: str, words: str) -> bool:
    return numbers in profile.numeric and words not in profile.numeric and not profile.columns[words].files


def _is_spelt_out(cell: str) -> bool:
    words = cell.split()
    return len(words) > 1 and all(len(word) == 1 for word in words)


def _unclear(profile: Profile, lead: str) -> OptionError:
    where, cells = profile.sample[0]
    others = [name for name in profile.columns if name != lead]
    by_length = sorted(others, key=lambda name: -len(str(cells.get(name, ""))))
    by_length.sort(key=lambda name: _is_spelt_out(str(cells.get(name, ""))))
    texts = by_length[:2] if len(others) > 1 else [*others, None]
    readings = []
    for text in texts:
        names = {name: f"column{int(name) + 1}" for name in profile.columns}
        names |= {name: "speaker" for name in others if len(others) <= 2 and _is_speaker(profile, name)}
        names |= {own: role for own, role in ((lead, "audio"), (text, "text")) if own}
        what = f"{cells.get(text)!r:.80} as the text" if text else "no text"
        readings.append(f"--columns {','.join(names.values())} takes {what}")
    return OptionError(
        f"{where}: the table has no header, and its rows do not tell which column is which in "
        f"{list(map(str, cells.values()))!r:.300}. Add a header, or name them. With {cells.get(lead)!r:.80} as the "
        f"audio, {', and '.join(readings)}. In Python, that is sb.Source(..., columns=[...])."
    )


def names_by_content(profile: Profile, are_ids_of_clips: Callable[[str], bool]) -> dict[str, str]:
    """The name of each numbered column, or "" if it is empty."""
    numbered = list(profile.columns)
    lead = next((name for name in numbered if profile.columns[name].names_clips), None)
    after_id = lead is None and are_ids_of_clips(numbered[0])
    if after_id:
        lead = numbered[0]
    others = [name for name in numbered if name != lead and profile.columns[name].filled]
    labels = _labels(profile, others, after_id=after_id) if lead else None
    if lead is None or labels is None:
        raise _unclear(profile, lead or numbered[0])
    empty = dict.fromkeys(numbered, "")
    return {**empty, lead: "audio", **dict(zip(others, labels, strict=True))}
