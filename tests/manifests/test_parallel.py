"""Text files whose lines belong together."""

import pytest

import streambatch as sb
from tests.manifests.both import both, examples, put


def pairs(tmp_path, files):
    return both([put(tmp_path / name, text) for name, text in files.items()])


@pytest.mark.parametrize("inner", ["\r", "\u2028", "\x0c", "\x85"])
def test_only_a_newline_ends_a_line(tmp_path, inner):
    rows = pairs(tmp_path, {"t.en": f"one{inner}more\ntwo\n", "t.de": f"eins\r\nzwei{inner}mehr\r\n"})
    assert rows == {"0": {"en": f"one{inner}more", "de": "eins"}, "1": {"en": "two", "de": f"zwei{inner}mehr"}}


def test_a_file_with_no_newline_has_carriage_returns(tmp_path):
    rows = pairs(tmp_path, {"a.txt": "one\r\rthree\r", "b.txt": "\ufeff1\n2\n3"})
    assert [tuple(row.values()) for row in rows.values()] == [("one", "1"), ("", "2"), ("three", "3")]


def test_parts_with_the_same_suffixes_follow_each_other(tmp_path):
    rows = pairs(tmp_path, {"a.de": "eins\n", "a.en": "one\n", "b.en": "two\n", "b.de": "zwei\n"})
    assert rows == {"0": {"de": "eins", "en": "one"}, "1": {"de": "zwei", "en": "two"}}


def test_files_of_different_lengths_are_refused(tmp_path):
    with pytest.raises(sb.Error, match=r"t\.de has 1 lines"):
        examples([put(tmp_path / "t.en", "one\ntwo\n"), put(tmp_path / "t.de", "eins\n")])
