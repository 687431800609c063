"""Lhotse's manifests, with Lhotse as the oracle."""

import json
import tarfile

import kaldiio
import lhotse
import numpy as np
import pytest
import soundfile
import torch
from lhotse import AudioSource, CutSet, MonoCut, MultiCut, Recording, SupervisionSegment
from lhotse.features.io import get_writer
from lhotse.supervision import AlignmentItem

import streambatch as sb
from streambatch.cli.main import main
from streambatch.manifests.context import Context
from streambatch.manifests.links.lhotse import ThroughLhotse
from streambatch.manifests.links.saving import save_link
from streambatch.manifests.options import Intake
from streambatch.manifests.reading import find_entries
from tests.manifests.both import both, clip, column, examples, put

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:__array_wrap__")


def recording(path, samples=8000, seed=0, **options):
    clip(path, samples, seed, **options)
    return Recording.from_file(path)


def spoken(own, name, start=0.0, duration=0.5, **labels):
    said = SupervisionSegment(name, own.id, 0, duration, **{"text": name, **labels})
    return MonoCut(name, start, duration, 0, [said], recording=own)


def saved(path, cuts):
    path.parent.mkdir(exist_ok=True)
    CutSet.from_cuts(cuts).to_file(path)
    return path


def edited(path, cuts, change):
    rows = [json.loads(json.dumps(cut.to_dict())) for cut in cuts]
    for row in rows:
        change(row)
    return put(path, "".join(json.dumps(row) + "\n" for row in rows))


def listed(source, **options):
    context = Context([source], Intake(**options))
    return list(find_entries(context)[1]), " ".join(context.report.notices)


def same_audio(got, wanted):
    np.testing.assert_array_equal(np.atleast_2d(got), wanted)


def with_features(cut, writer, seed=0, extra=0):
    frames = lhotse.utils.compute_num_frames(cut.duration, 0.01, cut.sampling_rate) + extra
    matrix = np.random.default_rng(seed).normal(size=(frames, 80)).astype("f4")
    key = writer.write(cut.id, matrix)
    place = (writer.name, str(writer.storage_path), key)
    features = lhotse.Features("kaldi-fbank", frames, 80, 0.01, cut.sampling_rate, cut.start, cut.duration, *place)
    return lhotse.fastcopy(cut, features=features)


@pytest.mark.parametrize("rate", [22050, 44100])
def test_times_round_as_lhotse_rounds_them(tmp_path, rate):
    own = recording(tmp_path / "r.flac", rate, rate=rate)
    cuts = [MonoCut(f"c{n}", n / 200, (20 + n % 7) / 200, 0, recording=own) for n in range(20)]
    cuts += [MonoCut(f"end{n}", n / 200, 1 - n / 200, 0, recording=own) for n in range(6)]
    cuts.append(MonoCut("beyond", 0.5, 0.6, 0, recording=own))
    rows = both(saved(tmp_path / "cuts.jsonl.gz", cuts))
    for cut in cuts:
        same_audio(rows[cut.id]["audio"], cut.load_audio())


def test_a_rounded_duration_means_the_whole_file(tmp_path):
    sound = clip(tmp_path / "r.wav", 3822)
    own = Recording.from_file(tmp_path / "r.wav")
    durations = {"up": 0.478, "down": 0.477, "less": 0.47, "exact": 3821 / 8000}
    cuts = [MonoCut(name, 0, duration, 0, recording=own) for name, duration in durations.items()]
    rows = both(saved(tmp_path / "cuts.jsonl", cuts))
    np.testing.assert_equal(column(rows, "audio"), [sound, sound, sound[:3760], sound[:3821]])


def test_channels_are_a_set_and_may_lie_in_several_files(tmp_path):
    clip(tmp_path / "a.wav", 8000, 1, channels=2)
    clip(tmp_path / "b.flac", 7990, 2)
    sources = [AudioSource("file", [2], str(tmp_path / "b.flac")), AudioSource("file", [0, 1], str(tmp_path / "a.wav"))]
    own = Recording("r", sources, 8000, 8000, 1.0)
    picks = [([1, 0], 0.3), ([1, 2], 0.3), ([2, 0, 2], 0.75), ([0, 2], 0.76)]
    cuts = [MultiCut(f"c{n}", 0.25, duration, channels, recording=own) for n, (channels, duration) in enumerate(picks)]
    path = saved(tmp_path / "cuts.jsonl", cuts)
    rows = both(path)
    for cut in cuts:
        same_audio(rows[cut.id]["audio"], cut.load_audio())
    assert not any(isinstance(entry.values["audio"], ThroughLhotse) for entry in listed(path)[0])


def test_times_are_seconds_when_the_file_has_another_rate(tmp_path):
    time = np.arange(24000) / 24000
    soundfile.write(tmp_path / "r.wav", np.concatenate([np.sin(2 * np.pi * hz * time) / 2 for hz in (300, 900)]), 24000)
    own = Recording("r", [AudioSource("file", [0], "r.wav")], 8000, 16000, 2.0)
    cut = spoken(own, "last", 1.0, 1.0)
    for row in both(saved(tmp_path / "cuts.jsonl", [cut, cut.perturb_volume(0.5)])).values():
        assert (len(row["audio"]), np.abs(np.fft.rfft(row["audio"])).argmax()) == (8000, 900)


@pytest.fixture
def one_thread():
    """The last bit of what torch resamples depends on its threads, and a reader has one."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("one_thread")
def test_mixed_transformed_and_padding_cuts(tmp_path, monkeypatch):
    a = spoken(recording(tmp_path / "a.wav", 9000, 1), "a", 0.123, 0.777, speaker="x", language="de")
    b = spoken(recording(tmp_path / "b.flac", 5000, 2), "b", 0.05, 0.41, speaker="y", language="de")
    a.snr = 3
    response = recording(tmp_path / "rir.wav", 200, 3)
    made = [
        a.mix(b, offset_other_by=0.5003, snr=7),
        a.mix(b, snr=10).unmix()[1],
        a.append(b).pad(2.0, direction="both").truncate(offset=0.3, duration=1.2),
        a.perturb_speed(1.1).perturb_volume(0.5),
        a.resample(16000).perturb_speed(0.9).resample(8000),
        a.reverb_rir(response),
        a.append(b).reverb_rir(response),
        lhotse.cut.PaddingCut("", 0.25, 8000, -23.0, num_samples=2000),
    ]
    cuts = [cut.with_id(f"c{n}") for n, cut in enumerate(made)]
    path = saved(tmp_path / "cuts.jsonl", cuts)
    with monkeypatch.context() as patch:
        patch.setattr(ThroughLhotse, "_make", None)  # Indexing loads nothing.
        assert len(sb.BatchDataset(path, max_cuts=1)) == len(cuts)
    rows = both(path)
    for cut in cuts:
        row = rows[cut.id]
        np.testing.assert_allclose(row["audio"], cut.load_audio()[0], atol=1e-6)
        assert (row["text"] or "") == " ".join(own.text for own in cut.supervisions)
        times = [[own["start"], own["duration"]] for own in row["supervisions"]]
        np.testing.assert_allclose(times, [[own.start, own.duration] for own in cut.supervisions], atol=1e-7)
    assert [rows["c0"][name] for name in ("speaker", "language", "snr")] == [None, "de", 3]


@pytest.mark.parametrize(
    "storage", ["numpy_files", "numpy_hdf5", "lilcom_files", "lilcom_chunky", "lilcom_hdf5", "chunked_lilcom_hdf5"]
)
def test_features_of_every_storage(tmp_path, storage):
    with get_writer(storage)(tmp_path / "feats") as writer:
        long = with_features(spoken(recording(tmp_path / "l.wav", 96000), "long", 0, 12.0), writer)
        short = with_features(spoken(long.recording, "short", 1.0, 0.5), writer, 1, extra=-1)
    parts = [long.truncate(offset=start, duration=0.777).with_id(str(start)) for start in (0.0, 4.555, 5.0, 11.2)]
    mixes = [parts[1].pad(1.0).with_id("padded"), parts[1].mix(short, 0.4, snr=5).with_id("mixed")]
    cuts = [cut.drop_recording() for cut in (long, short, *parts, *mixes)]
    path = saved(tmp_path / "cuts.jsonl", cuts)
    rows = both(path)
    for cut in cuts:
        np.testing.assert_array_equal(rows[cut.id]["features"], cut.load_features().astype("f4"))
    assert len(sb.BatchDataset(path, max_duration=12.0, where=lambda table: table["key"] == "long")) == 1


def test_features_in_kaldi_archives(tmp_path):
    matrix = np.random.default_rng(0).normal(size=(100, 3)).astype("f4")
    kaldiio.save_ark(str(tmp_path / "f.ark"), {"other": -matrix, "m": matrix}, scp=str(tmp_path / "f.scp"))
    places = ["f.scp", (tmp_path / "f.scp").read_text().split()[-1]]
    stored = [lhotse.Features("kaldi-fbank", 100, 3, 0.01, 8000, 0, 1.0, "kaldiio", place, "m") for place in places]
    cuts = [MonoCut(f"c{n}", 0.25, 0.5, 0, features=features) for n, features in enumerate(stored)]
    np.testing.assert_equal(column(both(saved(tmp_path / "cuts.jsonl", cuts)), "features"), [matrix[25:75]] * 2)


def test_a_link_lists_only_the_chunks_that_it_needs(tmp_path):
    own = Recording("r", [AudioSource("file", [0], "r.wav")], 8000, 8000 * 36000, 36000.0)
    key = ",".join(["0", *["23456"] * 7200])
    features = lhotse.Features("fbank", 3_600_000, 80, 0.01, 8000, 0, 36000.0, "lilcom_chunky", "f.lca", key)
    cut = lhotse.fastcopy(spoken(own, "c", 20000.0, 6.0), features=features)
    entries, _ = listed(saved(tmp_path / "cuts.jsonl", [cut, cut.pad(7.0)]))
    assert max(len(save_link(entry.values["features"])) for entry in entries) < 1200


def with_custom(tmp_path, count=3):
    cuts = []
    with lhotse.NumpyFilesWriter(tmp_path / "arrays") as writer:
        for n in range(count):
            random = np.random.default_rng(n)
            cut = spoken(recording(tmp_path / f"{n}.wav", 8000, n), f"c.{n}", 0, 1.0, custom={"mood": f"m{n}"})
            cut.target = recording(tmp_path / f"t{n}.wav", 16000, 10 + n, rate=16000, channels=2)
            cut.target_channel_selector = [1]
            cut.prompt = recording(tmp_path / f"p{n}.wav", 3000, 20 + n)
            cut.prompt_unaligned = True
            cut.vector = writer.store_array(f"vec{n}", random.normal(size=4).astype("f2"))
            cut.units = writer.store_array(f"uni{n}", random.integers(0, 9, 50), frame_shift=0.02, temporal_dim=0)
            cut.codes = writer.store_array(f"cod{n}", random.integers(0, 9, (3, 25)), frame_shift=0.04, temporal_dim=1)
            cut.score = n / 2
            cuts.append(cut.truncate(offset=n / 10, duration=0.53 + n / 10, preserve_id=True))
    return cuts


def check_custom(row, cut):
    same_audio(row["audio"], cut.load_audio())
    same_audio(row["target"], cut.load_custom("target"))
    for name in ("vector", "units", "codes"):
        wanted = cut.load_custom(name)
        np.testing.assert_array_equal(row[name], wanted.T)
        assert row[name].dtype == wanted.dtype
    assert (row["score"], row["mood"]) == (cut.score, cut.supervisions[0].mood)


def test_custom_values_are_fields(tmp_path):
    cuts = with_custom(tmp_path)
    path = saved(tmp_path / "cuts.jsonl", cuts)
    rows = both(path, shard_format="parquet")
    for cut in cuts:
        check_custom(rows[cut.id], cut)
        same_audio(rows[cut.id]["prompt"], cut.load_custom("prompt"))
    chunks = sb.BatchDataset(path, {"units": sb.Array()}, max_duration=0.8, ordering="stored")
    assert [batch["keys"] for batch in chunks] == [[cut.id] for cut in cuts]


def test_splitting_does_not_copy_a_timed_array_into_each_piece(tmp_path, capsys):
    path = saved(tmp_path / "cuts.jsonl", with_custom(tmp_path, 1))
    assert main(["convert", str(path), str(tmp_path / "out"), "--max-seconds", "0.2", "-j", "1"]) != 0
    assert "its 'units' cannot be split" in capsys.readouterr().err


def test_custom_values_of_mixed_cuts(tmp_path):
    a, b, _ = with_custom(tmp_path)
    for cut in (a, b):
        del cut.custom["prompt"], cut.custom["prompt_unaligned"], cut.custom["target_channel_selector"]
    padded = b.pad(1.3, direction="both", pad_value_dict={"units": -1, "codes": -2})
    check_custom(both(saved(tmp_path / "padded.jsonl", [padded]))[padded.id], padded)
    joined = a.append(b)
    path = saved(tmp_path / "joined.jsonl", [joined])
    same_audio(both(path)[joined.id]["target"], joined.load_custom("target"))
    assert "'units' is left out of mixed cuts" in listed(path)[1]


@pytest.mark.parametrize("shard_size", [2, None])
def test_shar_gives_every_side_field(tmp_path, shard_size):
    with lhotse.NumpyFilesWriter(tmp_path / "feats") as writer:
        cuts = [with_features(cut, writer) for cut in with_custom(tmp_path)]
    fields = {"recording": "flac", "features": "lilcom", "target": "wav", "prompt": "flac", "score": "jsonl"}
    fields |= dict.fromkeys(["vector", "units", "codes"], "numpy")
    shar = tmp_path / "shar"
    shar.mkdir()
    CutSet.from_cuts(cuts).to_shar(shar, fields, shard_size=shard_size)
    with lhotse.shar.SharWriter(shar, {"later": "jsonl"}, shard_size, include_cuts=False) as writer:
        for cut in cuts:
            writer.write(lhotse.fastcopy(cut, custom={"later": cut.id} if cut is not cuts[1] else {}))
    rows = both(shar)
    for cut, original in zip(CutSet.from_shar(in_dir=shar), cuts, strict=True):
        check_custom(rows[cut.id], cut)
        np.testing.assert_array_equal(rows[cut.id]["features"], cut.load_features())
        same_audio(rows[cut.id]["prompt"], original.load_custom("prompt"))
    assert column(rows, "later") == ["c.0", None, "c.2"]
    if shard_size:
        (shar / "cuts.000001.jsonl.gz").rename(tmp_path / "aside")
        with pytest.raises(sb.Error, match=r"\.000001\.\S+ has no file of cuts"):
            examples(shar)
        (tmp_path / "aside").rename(shar / "cuts.000001.jsonl.gz")
        (shar / "units.000001.tar").unlink()
        with pytest.raises(sb.Error, match=r"cuts.000001.jsonl.gz has no file of 'units'"):
            examples(shar)
        (shar / "units.000000.tar").unlink()
        assert "'units' is left out of cuts where the Shar has no tars" in listed(shar)[1]


def test_what_a_shar_left_behind_is_served_only_where_it_is_still_right(tmp_path):
    whole, part = with_custom(tmp_path, 2)
    whole = lhotse.fastcopy(whole, duration=1.0)
    shar = tmp_path / "shar"
    shar.mkdir()
    CutSet.from_cuts([whole, part]).to_shar(shar, {"recording": "flac"})
    rows = both(shar)
    check_custom(rows[whole.id], whole)
    np.testing.assert_array_equal(rows[part.id]["vector"], part.load_custom("vector"))
    assert rows[part.id]["target"].size == rows[part.id]["units"].size == 0
    assert "'target' is left out of cuts where it was not exported" in listed(shar)[1]


def test_folders_may_use_the_same_relative_paths(tmp_path):
    sounds = [clip(tmp_path / name / "r.wav", 4000, seed) for seed, name in enumerate("ab")]
    own = Recording("r", [AudioSource("file", [0], "r.wav")], 8000, 4000, 0.5)
    for name in "ab":
        saved(tmp_path / name / "cuts.jsonl", [spoken(own, name)])
    np.testing.assert_equal(column(both(tmp_path), "audio"), sounds)


def aligned(tmp_path):
    own = recording(tmp_path / "r.wav", 80000)
    said = [
        SupervisionSegment(
            text, own.id, start, 1.5, text=text, alignment={"word": [AlignmentItem(text, 4 + start + 0.75, 0.5, 0.5)]}
        )
        for text, start in (("one", 0.0), ("two", 2.25))
    ]
    return MonoCut("c", 4.0, 4.0, 0, said, recording=own)


def words(segments):
    return [[round(time, 3) for time in word[1:3]] for own in segments for word in own["alignment"]["word"]]


def test_words_count_from_the_cut_and_move_with_it(tmp_path):
    cut = aligned(tmp_path)
    path = saved(tmp_path / "cuts.jsonl", [cut, cut.pad(5.0, direction="left").with_id("padded")])

    def by_row(source=path, **options):
        dataset = sb.BatchDataset(source, ordering="stored", **{"max_cuts": 1, **options})
        return [words(row) for batch in dataset for row in batch["supervisions"]]

    rows = both(path)
    assert rows["c"]["supervisions"][0]["alignment"] == {"word": [["one", 0.75, 0.5, 0.5]]}
    assert by_row() == [[[0.75, 0.5], [3, 0.5]], [[1.75, 0.5], [4, 0.5]]]
    assert by_row(transforms=[sb.Speed([1.25])])[0] == [[0.6, 0.4], [2.4, 0.4]]
    chosen = sb.BatchDataset(path, max_cuts=1, transforms=[sb.Speed([1.25])]).batch(["c"])
    assert (words(chosen["supervisions"][0]), chosen["audio"].shape) == ([[0.6, 0.4], [2.4, 0.4]], (1, 25600))
    assert by_row(chunking="8000:8000")[:4] == [[[0.75, 0.25]], [[0, 0.25]], [], [[0, 0.5]]]
    (packed,) = by_row(max_cuts=None, max_duration=20, packing=sb.Packing(80000))
    assert packed in ([[0.75, 0.5], [3, 0.5], [5.75, 0.5], [8, 0.5]], [[1.75, 0.5], [4, 0.5], [5.75, 0.5], [8, 0.5]])
    assert main(["convert", str(path), str(tmp_path / "out"), "--max-seconds", "2", "-j", "1"]) == 0
    assert words(examples(tmp_path / "out")["c-0001"]["supervisions"]) == [[1, 0.5]]


def test_words_whose_place_is_lost_are_set_apart(tmp_path):
    shar = tmp_path / "shar"
    shar.mkdir()
    CutSet.from_cuts([aligned(tmp_path)]).to_shar(shar, {"recording": "wav"})
    (entry,), notices = listed(shar)
    assert entry.values["supervisions"][0]["unplaced_alignment"] == {"word": [["one", 4.75, 0.5, 0.5]]}
    assert "alignment" not in entry.values["supervisions"][0]
    assert "Some alignments lie outside" in notices


def prepared(folder, name, seed=0):
    own = recording(folder.parent / f"{name}.wav", seed=seed)
    said = [SupervisionSegment(f"{name}-{n}", own.id, n / 2, 0.4, text=name, gender="f") for n in range(2)]
    folder.mkdir(exist_ok=True)
    recordings = lhotse.RecordingSet([own, recording(folder.parent / f"silent-{name}.wav")])
    recordings.to_file(folder / f"c_recordings_{name}.jsonl.gz")
    lhotse.SupervisionSet(said).to_file(folder / f"c_supervisions_{name}.jsonl.gz")
    return list(CutSet.from_manifests(recordings, lhotse.SupervisionSet(said)))[:1]


def test_recordings_with_supervisions_need_one_split(tmp_path):
    folder = tmp_path / "manifests"
    prepared(folder, "train")
    (whole,) = prepared(folder, "test", 1)
    with pytest.raises(sb.Error, match=r"several splits.*test.*train"):
        examples(folder)
    rows = both(folder, split="test")
    assert (list(rows), column(rows, "gender")) == (["test-0", "test-1"], ["f", "f"])
    for cut in whole.trim_to_supervisions():
        same_audio(rows[cut.id]["audio"], cut.load_audio())
    entries, notices = listed(folder / "c_recordings_test.jsonl.gz")
    assert [entry.key for entry in entries] == list(rows)
    assert "1 recording(s) in c_recordings_test.jsonl.gz have no supervision" in notices


def test_a_folder_neither_doubles_nor_drops(tmp_path):
    folder = tmp_path / "data" / "manifests"
    a = prepared(folder, "a")[0].with_id("whole")
    (b,) = prepared(folder, "b")
    saved(tmp_path / "data" / "fbank" / "cuts_a.jsonl", [a])
    with pytest.raises(sb.Error, match="hold the same part of"):
        examples(tmp_path / "data")
    saved(folder / "cuts_a.jsonl", [a])
    saved(folder / "unnamed.jsonl", [b])
    entries, notices = listed(folder)
    assert [entry.key for entry in entries] == [a.id, b.id]
    assert "c_recordings_a.jsonl.gz, c_recordings_b.jsonl.gz" in notices
    trimmed = saved(folder / "cuts_a_trimmed.jsonl", a.trim_to_supervisions())
    with pytest.raises(sb.Error, match=r"cuts_a.jsonl:1 and .*trimmed.jsonl:1 hold the same part of .*a.wav"):
        examples(folder)
    assert len(examples([folder / "cuts_a.jsonl", trimmed])) == 3


@pytest.mark.parametrize("change", [lambda cut: cut, lambda cut: cut.pad(1.0), lambda cut: cut.perturb_volume(2)])
def test_commands_run_only_when_allowed_and_never_through_lhotse(tmp_path, monkeypatch, change):
    plain = spoken(recording(tmp_path / "r.wav"), "c", 0.25)
    wanted = change(plain).load_audio()
    monkeypatch.setattr(AudioSource, "load_audio", None)

    def manifest(name, type, source):
        own = lhotse.fastcopy(plain.recording, sources=[AudioSource(type, [0], source)])
        return saved(tmp_path / f"{name}.jsonl", [change(lhotse.fastcopy(plain, recording=own))])

    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        archive.add(tmp_path / "r.wav", "in/r.wav")
    for path in (manifest("decodes", "command", "sox r.wav -t wav -"), manifest("tar", "file", "all.tar/in/r.wav")):
        same_audio(*column(both(path), "audio"), wanted)
    runs = manifest("runs", "command", "touch ran; cat r.wav")
    with pytest.raises(sb.Error, match="--allow-commands"):
        examples(runs)
    with pytest.raises(sb.Error, match="URLs are never fetched"):
        examples(manifest("url", "url", (tmp_path / "r.wav").as_uri()))
    assert not (tmp_path / "ran").exists()
    assert main(["convert", str(runs), str(tmp_path / "out"), "--allow-commands", "--root", str(tmp_path), "-j1"]) == 0
    same_audio(*column(examples(tmp_path / "out"), "audio"), wanted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda row: row["features"].update(storage_type="memory_raw"),
            "stored as 'memory_raw', which is never loaded",
        ),
        (lambda row: row["features"].update(start=0.2), "its array only at 0.2 s"),
        (lambda row: row.update(channel=3), r"channels \[3\], but its recording has \[0\]"),
        (lambda row: row.update(duration=2), "outside its 1 s of audio"),
        (lambda row: row.pop("start"), "not a whole Lhotse manifest"),
    ],
)
def test_a_bad_cut_is_refused_with_its_line(tmp_path, change, message):
    with lhotse.NumpyFilesWriter(tmp_path / "feats") as writer:
        cut = with_features(spoken(recording(tmp_path / "r.wav"), "c"), writer)
    with pytest.raises(sb.Error, match=f"cuts.jsonl:1.*{message}"):
        examples(edited(tmp_path / "cuts.jsonl", [cut], change))


def test_shar_pointers_give_what_lhotse_loads(tmp_path):
    indexed = pytest.importorskip("lhotse.shar.readers.indexed")
    with lhotse.NumpyFilesWriter(tmp_path / "feats") as writer:
        cuts = [with_features(cut, writer) for cut in with_custom(tmp_path)]
    fields = {"recording": "flac", "features": "lilcom", "target": "wav", "prompt": "flac"}
    fields |= dict.fromkeys(["vector", "units", "codes"], "numpy")
    shar = tmp_path / "shar"
    shar.mkdir()
    CutSet.from_cuts(cuts).to_shar(shar, fields, shard_size=2, compress_jsonl=False)
    lazy = indexed.LazyIndexedSharIterator(in_dir=shar, lazy=True)
    path = put(tmp_path / "lazy.jsonl", "".join(json.dumps(cut.to_dict(), default=str) + "\n" for cut in lazy))
    assert "shar_ptr_array" in path.read_text()
    rows = both(path)
    for cut, original in zip(CutSet.from_file(path), cuts, strict=True):
        check_custom(rows[cut.id], cut)
        same_audio(rows[cut.id]["audio"], cut.load_audio())
        same_audio(rows[cut.id]["prompt"], original.load_custom("prompt"))
        np.testing.assert_array_equal(rows[cut.id]["features"], cut.load_features())
    put(path, path.read_text().replace("?o=0&", "?o=99999999&"))
    with pytest.raises(sb.ExampleError, match="points at no data"):
        examples(path)


def test_cuts_may_be_yaml(tmp_path):
    cut = spoken(recording(tmp_path / "r.wav"), "u", 0.25)
    same_audio(examples(saved(tmp_path / "cuts.yaml", [cut]))["u"]["audio"], cut.load_audio())


def test_turns_are_not_placed_in_cuts_that_have_lost_their_place(tmp_path):
    cut = spoken(recording(tmp_path / "r.wav"), "u", 0.25)
    turns = put(tmp_path / "t.rttm", "SPEAKER r 1 0.3 0.1 <NA> <NA> s <NA> <NA>\n")
    with pytest.raises(sb.OptionError, match="is mixed or transformed"):
        examples(saved(tmp_path / "padded" / "cuts.jsonl", [cut.pad(1, direction="left")]), join=turns)
    (tmp_path / "shar").mkdir()
    CutSet.from_cuts([cut]).to_shar(tmp_path / "shar", {"recording": "flac"})
    with pytest.raises(sb.OptionError, match="Every key of"):
        examples(tmp_path / "shar", join=turns)
