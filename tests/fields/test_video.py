"""A clip's picture and sound keep one clock."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest

import streambatch as sb
from streambatch.cli.main import main
from streambatch.fields import timeline
from streambatch.fields.base import Inputs
from streambatch.formats.refs import Form, Measure
from tests.corpora import pack

RATE = 8000
CODECS = {
    "matroska": ("ffv1", "flac"),
    "mp4": ("libx264", "aac"),
    "webm": ("libvpx-vp9", "libopus"),
    "avi": ("libx264", "pcm_s16le"),
}
SHADE = 4  # Frame n has n times this, which lossy codecs keep apart.


def clip(fps, times, sounds=(), format="matroska", codec=None):
    """Frames at these times, and sound in these (start, end) spans. The sound has a click at every whole second."""
    picture_codec, sound_codec = CODECS[format]
    out = io.BytesIO()
    with av.open(out, "w", format) as file:
        picture = file.add_stream(codec or picture_codec, fps, width=16, height=16)
        picture.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        picture.bit_rate = 10**6
        tick = picture.codec_context.time_base = Fraction(1, fps if format == "avi" else 3000)
        sound = file.add_stream(sound_codec, RATE, layout="mono") if sounds else None
        for number, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(np.full((16, 16, 3), number * SHADE, np.uint8))
            frame.pts = round(time / tick)
            frame.time_base = tick
            file.mux(picture.encode(frame))
        file.mux(picture.encode())
        for start, end in sounds:
            at = np.arange(round(start * RATE), round(end * RATE))
            frame = av.AudioFrame.from_ndarray(np.int16([(at % RATE == 0) * (at > 0) * 30_000]), layout="mono")
            frame.rate = RATE
            frame.pts = int(at[0])
            frame.time_base = Fraction(1, RATE)
            file.mux(sound.encode(frame))
        if sound:
            file.mux(sound.encode())
    return out.getvalue()


def batch_of(folder, clips, fields, **options):
    shard = pack(folder / "0.tar", {f"c{number}.mkv": data for number, data in enumerate(clips)})
    dataset = sb.BatchDataset(shard, fields, max_cuts=99, ordering="stored", **options)
    (batch,) = dataset
    assert all(batch[f"{name}_lens"].tolist() == list(dataset.plan(0)[0].lens[name]) for name in fields)
    return batch


def numbers(frames):
    return (frames.float().mean((1, 2, 3)) / SHADE).round().int().tolist()


def both(rate=None):
    return {"video": sb.Video("mkv", rate=rate), "audio": sb.Audio("mkv", rate=RATE)}


@pytest.mark.parametrize("format", ["matroska", "mp4", "webm"])
@pytest.mark.parametrize(("picture", "sound"), [(0, 0), (0, 0.3), (0.4, 0), (0.6, 0.2), (0.2, 0.6)])
def test_a_late_sound_or_picture_keeps_its_place(tmp_path, format, picture, sound):
    data = clip(25, np.arange(picture, 1.59, 0.04), [(sound, 1.6)], format)
    batch = batch_of(tmp_path, [data], both(25))
    frames = numbers(batch["video"][0])
    click = int(batch["audio"][0].argmax()) / RATE
    assert frames.index(round((1 - picture) * 25)) / 25 == pytest.approx(click, abs=0.021)
    # Where an encoder's delay is not cut off, the sound starts that much earlier.
    assert click == pytest.approx(1 - min(picture, sound), abs=0.13 if format == "mp4" else 0.01)
    held = len(frames) - round((1.6 - picture) * 25)
    assert frames == [0] * held + list(range(len(frames) - held))


def test_avi_whose_frames_are_stored_out_of_order(tmp_path):
    batch = batch_of(tmp_path, [clip(25, np.arange(40) / 25, [(0, 1.6)], "avi")], both())
    assert numbers(batch["video"][0]) == list(range(40))
    assert batch["audio"][0].argmax() == RATE


def test_motion_jpeg_is_no_cover_art(tmp_path):
    batch = batch_of(tmp_path, [clip(10, np.arange(12) / 10, [(0.3, 1.2)], codec="mjpeg")], both())
    assert batch["audio"][0].argmax() == RATE


@pytest.mark.parametrize("resumes", [1.536, 0.864])
def test_sound_keeps_its_place_after_a_gap_or_an_overlap(tmp_path, monkeypatch, resumes):
    monkeypatch.setitem(CODECS, "matroska", ("ffv1", "pcm_s16le"))
    data = clip(10, np.arange(25) / 10, [(0, 0.8), (0.8, 1.152), (resumes, 2.5)])
    wave = batch_of(tmp_path, [data], both())["audio"][0]
    assert (len(wave), wave.nonzero().flatten().tolist()) == (2.5 * RATE, [RATE, 2 * RATE])


@pytest.mark.parametrize(
    ("fps", "rate", "wanted"),
    [
        (30, None, list(range(12))),
        (30, 25, [0, 1, 2, 4, 5, 6, 7, 8, 10, 11]),
        (30, 10, [0, 3, 6, 9]),
        (60, 30, [0, 2, 4, 6, 8, 10]),
        (10, 30, np.repeat(range(12), 3).tolist()),
        (30, 0.5, [0]),
    ],
)
def test_rate_drops_or_repeats_frames(tmp_path, fps, rate, wanted):
    batch = batch_of(tmp_path, [clip(fps, np.arange(12) / fps)], {"video": sb.Video("mkv", rate=rate)})
    assert numbers(batch["video"][0]) == wanted


def test_a_picture_that_is_late_by_half_a_frame_loses_none(tmp_path):
    batch = batch_of(tmp_path, [clip(30, 0.05 + np.arange(30) / 30, [(0, 1)])], both())
    assert numbers(batch["video"][0]) == [0, 0, *range(30)]


@pytest.mark.parametrize("format", ["matroska", "mp4"])
def test_a_variable_frame_rate_becomes_constant(tmp_path, format):
    data = clip(10, [0, 0.1, 0.2, 0.6, 0.7, 0.8, 0.9], format=format)
    batch = batch_of(tmp_path, [data], {"video": sb.Video("mkv", rate=10), "own": sb.Video("mkv")})
    assert numbers(batch["video"][0]) == [0, 1, 2, 2, 2, 2, 3, 4, 5, 6]
    assert numbers(batch["own"][0]).count(2) >= 3


@pytest.mark.parametrize("chunking", [10, sb.RandomCrop(10, 4)])
def test_chunks_and_crops_of_clips_at_several_rates_stay_in_step(tmp_path, chunking):
    clips = [clip(30, np.arange(48) / 30, [(0.3, 1.6)]), clip(10, np.arange(4, 16) / 10, [(0, 1.6)])]
    with pytest.raises(sb.OptionError, match=r"sb.Video\(\.\.\., rate="):
        batch_of(tmp_path, clips, both())
    whole = batch_of(tmp_path, clips, both(25))
    assert (whole["video_lens"].tolist(), whole["audio"].argmax(1).tolist()) == ([40, 40], [RATE, RATE])
    assert [numbers(row)[25] for row in whole["video"]] == [30, 6]
    parts = batch_of(tmp_path, clips, both(25), chunking=chunking)
    assert len(parts["keys"]) == 8
    for key, start, video, audio in zip(parts["keys"], parts["starts"], parts["video"], parts["audio"], strict=True):
        row = int(key[1:])
        assert video.equal(whole["video"][row, start : start + 10])
        assert audio.equal(whole["audio"][row, start * 320 : (start + 10) * 320])


def test_an_index_that_counted_stored_frames_is_not_used(tmp_path, monkeypatch):
    shard = pack(tmp_path / "0.tar", {"c.mkv": clip(10, [0, 0.4])})
    with monkeypatch.context() as patch:
        patch.setattr(sb.Video, "inputs", Inputs(family="video", kinds=("video",)))
        patch.setattr(sb.Video, "measure", lambda *_: Measure(2, Form("video", "|u1", (3, 16, 16), 10)))
        assert main(["index", shard]) == 0
    (batch,) = sb.BatchDataset(shard, max_cuts=1)
    assert numbers(batch["video"][0]) == [0, 0, 0, 0, 1]


def test_sound_that_was_indexed_without_its_times_is_refused_until_it_is_indexed_again(tmp_path, monkeypatch):
    shard = pack(tmp_path / "0.tar", {"c.mkv": clip(10, np.arange(12) / 10, [(0.3, 1.2)])})

    def batches():
        return list(sb.BatchDataset(shard, {"audio": sb.Audio("mkv")}, max_cuts=1, on_error="skip"))

    with monkeypatch.context() as patch:
        patch.setattr(timeline, "first_time", lambda *_: None)
        batches()
    with pytest.raises(sb.ShardError, match="index --force"):
        batches()
    assert main(["index", "--force", shard]) == 0
    assert batches()[0]["audio"].argmax() == RATE
