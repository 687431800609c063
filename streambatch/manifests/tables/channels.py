"""Which column says what channel of a recording a row means."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from streambatch.errors import OptionError
from streambatch.formats.tables import plain_name
from streambatch.manifests.tables.profile import Profile
from streambatch.manifests.tables.stretches import Evidence

_FIRST_NUMBERS = {"channel_from_0": 0, "channel_from_1": 1, "channel_selector": 0}  # The last is NeMo's.
_NAMES = (*_FIRST_NUMBERS, "channel", "chan", "channel_id", "channel_index")
_SIDES = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}


class ChannelColumn(NamedTuple):
    name: str
    first: int  # The number that it gives the first channel.

    def picked(self, cells: Mapping[str, Any]) -> tuple[int] | None:
        """None for all of them."""
        text = str(cells.get(self.name)).lower()
        if text in _SIDES:
            return (_SIDES[text],)
        return (int(text) - self.first,) if text.isdecimal() and int(text) >= self.first else None


def settle_channel(profile: Profile, evidence: Evidence) -> ChannelColumn | None:
    """Where the recordings are mono, or the cells are names, such a column picks nothing."""
    spelt = {plain_name(name): name for name, column in profile.columns.items() if column.filled and not column.nested}
    known = next((name for name in _NAMES if name in spelt), None)
    if known is None:
        return None
    name = profile.preferred(spelt[known], "channel", profile.columns)
    cells = {str(cell).lower() for cell in profile.columns[name].distinct}
    if not all(cell in _SIDES or re.fullmatch(r"\d{1,3}|-1|nan?", cell) for cell in cells):
        return None
    if known in _FIRST_NUMBERS:
        return ChannelColumn(name, _FIRST_NUMBERS[known])
    several = [seen for seen in evidence() if seen.channels > 1]
    if not several:
        return None
    numbers = {int(cell) for cell in cells if cell.isdecimal()}
    if not numbers or 0 in numbers:
        return ChannelColumn(name, 0)
    counts_them = all(str(seen.row.cells.get(name)) == str(seen.channels) for seen in evidence())
    if not counts_them and max(numbers) == max(seen.channels for seen in several):
        return ChannelColumn(name, 1)
    seen = several[0]
    raise OptionError(
        f"{seen.row.where}: {name!r} is {seen.row.cells.get(name)} for a recording of {seen.channels} channels, and no "
        f"row shows how it counts. Give --field channel_from_0={name} or --field channel_from_1={name}, or to read "
        "all channels, --field channel= with nothing after it. In Python, that is "
        "sb.Source(..., columns={NAME: COLUMN})."
    )
