"""The examples in the README and the docs run, and their links lead somewhere."""

import json
import re
import shlex

import pytest

import streambatch as sb
from streambatch.cli.main import main
from tests.corpora import ROOT, encoded, signal, some_lengths, write_audio

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """The files that the examples speak of."""
    monkeypatch.chdir(tmp_path)
    clips = {f"u{n}": encoded(signal(length, n)) for n, length in enumerate(some_lengths(30, low=9000, high=60_000))}
    sb.write(
        ({"key": key, "audio": clip, "text": "some words", "speaker": f"s{key[-1]}"} for key, clip in clips.items()),
        "train",
    )
    sb.write(({"audio": (signal(9000, n), 8000), "sentence": "hello"} for n in range(9)), "calls", format="parquet")
    write_audio("noise", [30_000])
    (tmp_path / "new_text.jsonl").write_text("".join(json.dumps({"id": key, "text": "new"}) + "\n" for key in clips))
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus" / "metadata.csv").write_text("path,text\n" + "".join(f"{key}.flac,words\n" for key in clips))
    for key, clip in clips.items():
        (tmp_path / "corpus" / f"{key}.flac").write_bytes(clip)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, workplace):
    names = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python" and page.name != "cookbook.md":  # test_cookbook.py runs those.
            exec(compile(code, page.name, "exec"), names)
        for line in re.findall(r"^streambatch (.*)", code, re.MULTILINE):
            assert main(shlex.split(line, comments=True)) == 0
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / target if target else page).read_text(), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        ]


def test_the_reference_names_every_option_and_public_name():
    text = (ROOT / "docs" / "api.md").read_text()
    options = sb.BatchDataset.__init__.__kwdefaults__
    assert [name for name in (*options, *sb.__all__) if not re.search(rf"[`.]{name}\b", text)] == []
