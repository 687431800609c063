"""Folders of clips with no manifest, in place and converted."""

import io

import numpy as np
import pytest

import streambatch as sb
from streambatch.manifests.context import Context
from streambatch.manifests.options import Intake
from streambatch.manifests.reading import Listed, find_entries
from tests.corpora import encoded, signal
from tests.manifests.both import both, clip, column, examples, put


def tree(top, files):
    """None stands for a clip."""
    for seed, (name, text) in enumerate(files.items()):
        if text is None:
            clip(top / name, 400, seed)
        else:
            put(top / name, text)
    return top


def labels(rows):
    return {
        key: {name: value for name, value in row.items() if name != "audio" and value is not None}
        for key, row in rows.items()
    }


def report(*sources, **options):
    context = Context(sources, Intake.of(**options))
    with Listed(context, *find_entries(context)) as listed:
        return listed.report


def container(format, codec, *, video=False):
    av = pytest.importorskip("av")
    data = io.BytesIO()
    with av.open(data, "w", format=format) as out:
        sound = out.add_stream(codec, rate=48000, layout="mono")
        if video:
            picture = out.add_stream("mpeg4", rate=10, width=16, height=16)
            out.mux(picture.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))))
            out.mux(picture.encode(None))
        frame = av.AudioFrame.from_ndarray(signal(4800)[None].astype(np.float32), format="flt", layout="mono")
        frame.rate = 48000
        out.mux(sound.encode(frame))
        out.mux(sound.encode(None))
    return data.getvalue()


# Each has its files, the split to choose, a subfolder, and the labels that both give.
CORPORA = {
    "LibriSpeech": (
        {
            "dev-clean/84/12/84-12-0000.flac": None,
            "dev-clean/84/12/84-12.trans.txt": "84-12-0000 GO ON\n",
            "test-clean/61/70/61-70-0000.flac": None,
            "test-clean/61/70/61-70.trans.txt": "61-70-0000 STOP\n",
        },
        "dev",
        "dev-clean/84",
        {"84-12-0000": {"text": "GO ON", "speaker": "84"}},
    ),
    "LibriTTS": (
        {
            "dev-clean/84/12/84_12_000007_000001.wav": None,
            "dev-clean/84/12/84_12_000007_000001.normalized.txt": "Mister Li.",
            "dev-clean/84/12/84_12_000007_000001.original.txt": "Mr. Li.",
            "dev-clean/84/12/84_12_000008_000000.wav": None,
            "dev-clean/84/12/84_12.trans.tsv": "84_12_000007_000001\tOld.\tOld.\n84_12_000008_000000\t2\ttwo\n",
        },
        "dev-clean",
        "dev-clean/84/12",
        {
            "84_12_000007_000001": {"text": "Mister Li.", "original_text": "Mr. Li.", "speaker": "84"},
            "84_12_000008_000000": {"text": "two", "original_text": "2", "speaker": "84"},
        },
    ),
    "VCTK 0.80": (
        {"wav48/p225/p225_001.wav": None, "txt/p225/p225_001.txt": "Call her.\n", "wav48/p315/p315_001.wav": None},
        None,
        "wav48",
        {"p225_001": {"text": "Call her.", "speaker": "p225"}, "p315_001": {"speaker": "p315"}},
    ),
    "VCTK 0.92": (
        {
            "wav48_silence_trimmed/s5/s5_001_mic1.flac": None,
            "wav48_silence_trimmed/s5/s5_001_mic2.flac": None,
            "txt/s5/s5_001.txt": "Ask him.\n",
        },
        None,
        "wav48_silence_trimmed/s5",
        {f"s5_001_{mic}": {"text": "Ask him.", "speaker": "s5", "microphone": mic} for mic in ("mic1", "mic2")},
    ),
    "AISHELL-1": (
        {
            "wav/train/S0002/BAC009S0002W0122.wav": None,
            "wav/dev/S0724/BAC009S0724W0121.wav": None,
            "wav/S0002.tar.gz": "What was unpacked.",
            "transcript/aishell_transcript_v0.8.txt": "BAC009S0002W0122 你 好\nBAC009S0724W0121 再见\n",
        },
        "train",
        "wav/train",
        {"BAC009S0002W0122": {"text": "你 好", "speaker": "S0002"}},
    ),
    "MLS": (
        {
            "dev/audio/10/20/10_20_000000.flac": None,
            "dev/transcripts.txt": "10_20_000000\tguten tag\n",
            "dev/segments.txt": "10_20_000000\tbook.mp3\t401.5\t417.25\n",
            "train/audio/11/20/11_20_000000.flac": None,
            "train/transcripts.txt": "11_20_000000\tnein\n",
        },
        "dev",
        "dev/audio/10",
        {
            "10_20_000000": {
                "text": "guten tag",
                "speaker": "10",
                "source_url": "book.mp3",
                "source_start": 401.5,
                "source_end": 417.25,
            }
        },
    ),
    "VoxCeleb": (
        {
            "dev/wav/id10001/1z-test_8w/00001.wav": None,
            "dev/wav/id10002/x9val3AbCd/00002.wav": None,
            "test/wav/id10270/5r-dev-C8/00003.wav": None,
        },
        "dev",
        "dev/wav",
        {
            "00001": {"speaker": "id10001", "video_id": "1z-test_8w"},
            "00002": {"speaker": "id10002", "video_id": "x9val3AbCd"},
        },
    ),
    "classes": (
        {"test/dog/a.wav": None, "test/train/b.wav": None, "train/dog/c.wav": None, "train/train/d.wav": None},
        "train",
        "train",
        {"c": {"label": "dog"}, "d": {"label": "train"}},
    ),
}


@pytest.mark.parametrize("name", CORPORA)
def test_known_corpora_work_as_they_unpack(tmp_path, name):
    files, split, subfolder, expected = CORPORA[name]
    tree(tmp_path, files)
    assert labels(both(tmp_path, split=split)) == expected
    assert labels(examples(tmp_path / subfolder)) == expected


@pytest.mark.parametrize("spelt", [str.upper, str.lower])
def test_timit_has_text_words_and_phones_and_each_clip_once(tmp_path, spelt):
    sounds = {}
    for seed, speaker in enumerate(["faaa0", "mbbb0"]):
        start = spelt(f"train/dr1/{speaker}/sa1")
        sounds[start] = clip(tmp_path / (start + spelt(".wav")), 400, seed)
        clip(tmp_path / (start + spelt(".wav") + ".wav"), 400, seed)
        put(tmp_path / (start + spelt(".txt")), "0 16000 2 kettles.\n")
        put(tmp_path / (start + spelt(".wrd")), "4000 12000 two\n12000 16000 kettles\n")
        put(tmp_path / (start + spelt(".phn")), "0 4000 h#\n")
    rows = both(tmp_path, shard_format="parquet")
    np.testing.assert_equal({key: row["audio"] for key, row in rows.items()}, sounds)
    assert labels(rows)[spelt("train/dr1/mbbb0/sa1")] == {
        "text": "2 kettles.",
        "speaker": spelt("mbbb0"),
        "dialect": spelt("dr1"),
        "words": [
            {"start": 0.25, "duration": 0.5, "text": "two"},
            {"start": 0.75, "duration": 0.25, "text": "kettles"},
        ],
        "phones": [{"start": 0, "duration": 0.25, "text": "h#"}],
    }
    assert report(tmp_path).fates["*.wav"] == "2 read as 'audio'; 2 left out"


def test_timit_outside_its_tree_still_loses_the_sample_numbers(tmp_path):
    tree(tmp_path, {"FAAA0_SX13.WAV.wav": None, "FAAA0_SX13.TXT": "0 900 Yes.\n", "a.wav": None, "a.txt": "0 9 no"})
    assert labels(both(tmp_path)) == {"FAAA0_SX13.WAV": {"text": "Yes.", "speaker": "FAAA0"}, "a": {"text": "0 9 no"}}


@pytest.mark.parametrize("source", [".", "data_aishell/wav"])
def test_aishells_archives_are_no_shards(tmp_path, source):
    files, split, _, expected = CORPORA["AISHELL-1"]
    tree(tmp_path / "data_aishell", files)
    assert labels(examples(sb.Source(tmp_path / source, split=split))) == expected


def test_the_files_of_another_split_need_no_notice(tmp_path):
    assert report(tree(tmp_path, CORPORA["MLS"][0]), split="dev").notices == []


def test_named_files_get_their_layouts_labels(tmp_path):
    files, _, _, expected = CORPORA["LibriSpeech"]
    assert labels(both(f"{tree(tmp_path, files)}/dev-clean/*/*/*.flac")) == expected


@pytest.mark.parametrize(
    "names",
    [("train/a.wav", "test/b.wav"), ("train_1.wav", "test_1.wav"), ("big_dog_train.wav", "cat_test.wav")],
)
def test_several_splits_need_one_chosen(tmp_path, names):
    tree(tmp_path, dict.fromkeys(names))
    with pytest.raises(sb.Error, match="several splits"):
        examples(tmp_path)
    assert list(both(tmp_path, split="train")) == [(tmp_path / names[0]).stem]
    assert report(tmp_path, split="train").fates["*.wav"] == "1 read as 'audio'; 1 of another split"


def test_stray_words_are_no_splits(tmp_path):
    assert list(both(tree(tmp_path, {"mic_test.wav": None, "train_whistle.wav": None}))) == [
        "mic_test",
        "train_whistle",
    ]


def test_folders_at_several_depths_are_no_classes(tmp_path):
    assert labels(both(tree(tmp_path, {"a.wav": None, "more/b.wav": None}))) == {"a": {}, "b": {}}


@pytest.mark.parametrize("shard_format", ["tar", "parquet"])
def test_clips_with_odd_suffixes_go_by_content(tmp_path, shard_format):
    sounds = {name: clip(tmp_path / name, 400, seed, rate=48000) for seed, name in enumerate(["a", "b.dat"])}
    tree(tmp_path, {"c.webm": container("webm", "libopus"), "d.mp4": container("mp4", "aac"), "e.dat": "no sound"})
    put(tmp_path / "film.mp4", container("mp4", "aac", video=True))
    rows = both(tmp_path, shard_format=shard_format)
    assert list(rows) == ["a", "b", "c", "d"]
    np.testing.assert_equal(column(rows, "audio")[:2], list(sounds.values()))
    assert all(4000 < len(sound) < 7000 for sound in column(rows, "audio")[2:])
    (notice,) = report(tmp_path).notices
    assert "film.mp4" in notice and "e.dat" in notice


def test_every_file_is_accounted_for(tmp_path):
    files = {"a.wav": None, "a.txt": "yes", "a.json": "{}", "a.TextGrid": "", "b.wav": None, "b.json": "{}"}
    found = report(tree(tmp_path, {**files, "README": "Hello", "labels.csv": "a,1"}))
    assert found.fates == {
        "*.wav": "2 read as 'audio'",
        "*.txt": "1 read as 'text'",
        "*.json": "2 left out",
        "*.textgrid": "1 left out",
        "*.csv": "1 left out",
        "files with no suffix": "1 left out",
    }
    left_out, table, textless = found.notices
    assert "2 *.json" in left_out and "labels.csv is not read" in table and "1 of 2 clips have no text" in textless


def test_a_folder_without_text_says_why(tmp_path):
    tree(tmp_path, {"audio/1/2/1_2_000000.flac": None})
    (lack,) = report(tmp_path).lacks
    assert "gives no text" in lack and "where MLS has any" in lack


def test_transcripts_of_lost_clips_are_noticed_and_bad_lines_refused(tmp_path):
    tree(tmp_path, {"audio/1/2/1_2_0.flac": None, "transcripts.txt": "1_2_0\tja\n1_2_1\tnein\n"})
    (notice,) = report(tmp_path).notices
    assert notice.startswith("1 line(s) of transcripts have no clip")
    put(tmp_path / "segments.txt", "1_2_0\tbook.mp3\tearly\tlate\n")
    with pytest.raises(sb.Error, match=r"segments\.txt:1: '1_2_0' is not followed by"):
        examples(tmp_path)


def test_new_clips_and_changed_text_are_noticed(tmp_path):
    tree(tmp_path, {"wav48/p1/p1_1.wav": None})
    assert labels(examples(tmp_path / "wav48")) == {"p1_1": {"speaker": "p1"}}
    for text in ("one", "two words"):
        put(tmp_path / "txt/p1/p1_1.txt", text)
        assert column(examples(tmp_path / "wav48"), "text") == [text]
    put(tmp_path / "wav48/p1/p1_2.wav", encoded(signal(400), 8000, "WAV"))
    assert list(examples(tmp_path / "wav48")) == ["p1_1", "p1_2"]


def test_arrays_count_where_there_is_no_audio(tmp_path):
    frames = np.arange(6, dtype=np.float32).reshape(3, 2)
    np.save(tmp_path / "a.npy", frames)
    put(tmp_path / "a.lab", "yes\n")
    np.testing.assert_equal(both(tmp_path), {"a": {"features": frames, "text": "yes"}})
