"""A shard format is one module."""

import subprocess
import sys

import pytest

import streambatch as sb

LINES = '''
from streambatch.formats.members import MemberShard, Place, list_archive


class LinesShard(MemberShard):
    """After a title, each line is a member: its name, a space, and its bytes."""

    format = "lines"
    suffixes = (".lines",)

    @classmethod
    def recognises(cls, head):
        return head.startswith(b"LINES\\n")

    @classmethod
    def scan(cls, file, storage, rule):
        title, *lines = file.blob().read().splitlines()
        places = []
        start = len(title) + 1
        for line in lines:
            name, _, data = line.partition(b" ")
            places.append(Place(name.decode(), start + len(name) + 1, len(data)))
            start += len(line) + 1
        return cls(file, list_archive(cls.format, file.name, places, rule), storage)
'''
USE = """
import sys
import streambatch as sb
from streambatch import formats
from streambatch.cli.main import main

formats.__path__.append("module")
for command in (["index", "in"], ["check", "in"], ["convert", "in", "out", "--no-shuffle"]):
    assert main([*command, "--jobs", "1"]) == 0
for folder in ("in", "out"):
    (batch,) = sb.BatchDataset(folder, {"text": sb.Text(), "n": sb.Value()}, max_cuts=9, ordering="stored")
    print(batch["keys"], batch["text"], batch["n"].tolist())
"""


def test_a_format_in_one_file_is_read_indexed_checked_and_converted(tmp_path):
    (tmp_path / "module").mkdir()
    (tmp_path / "module" / "lines.py").write_text(LINES)
    (tmp_path / "in").mkdir()
    members = ["LINES", "README.md no", "a.txt one", 'a.json {"n": 1}', "._a.txt no", "b.txt two", 'b.json {"n": 2}']
    (tmp_path / "in" / "0.lines").write_text("\n".join(members))
    output = subprocess.check_output([sys.executable, "-c", USE], cwd=tmp_path, text=True)
    assert output.splitlines()[-2:] == ["['a', 'b'] ['one', 'two'] [1, 2]"] * 2


def test_a_field_of_the_package_cannot_share_the_lengths_of_another():
    with pytest.raises(TypeError, match="family of its own"):
        type("Halves", (sb.SequenceField,), {"__module__": "streambatch.fields.halves", "decode": len})
