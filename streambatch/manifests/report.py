"""What a user should know about how a corpus was read."""

from dataclasses import dataclass, field


@dataclass
class Report:
    fates: dict[str, str] = field(default_factory=dict)  # What becomes of each column and file.
    notices: list[str] = field(default_factory=list)  # What was left out, or taken in a way that may surprise.
    lacks: list[str] = field(default_factory=list)  # That there is no audio or no text, and why.
    aliases: dict[str, str] = field(default_factory=dict)  # The field that a column became, where the names differ.

    def notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)
