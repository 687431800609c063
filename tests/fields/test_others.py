import io
import json
import sys

import av
import numpy as np
import PIL.Image
import pytest

import streambatch as sb
from tests.corpora import load, npy, pack


def batch_of(shard, fields=None, **options):
    return load(sb.BatchDataset(shard, fields, **{"max_cuts": 9, "ordering": "stored", **options}))[0]


def test_arrays_in_any_layout_and_values_in_json(tmp_path):
    matrix = np.arange(6, dtype=np.float32).reshape(3, 2)
    members = {}
    for key, stored in {"a": matrix, "b": np.asfortranarray(matrix), "c": matrix.astype(">f4")}.items():
        members |= {
            f"{key}.x.npy": npy(stored),
            f"{key}.cls": b"3\n",
            f"{key}.json": json.dumps({"who": {"name": key}, "ids": [1, 2]}).encode(),
        }
    fields = {
        "x": sb.Array(),
        "same": sb.Value("x"),
        "cls": sb.Value(),
        "who": sb.Text("json:who.name"),
        "ids": sb.Array(),
        "json": sb.Value(),
    }
    batch = batch_of(pack(tmp_path / "0.tar", members), fields)
    assert batch["x"].tolist() == batch["same"].tolist() == [matrix.tolist()] * 3
    assert (batch["cls"].tolist(), batch["who"], batch["ids"].tolist(), batch["json"][1]["who"]) == (
        [3] * 3,
        ["a", "b", "c"],
        [[1, 2]] * 3,
        {"name": "b"},
    )


def test_mixed_types_name_the_option(tmp_path):
    shard = pack(tmp_path / "0.tar", {"a.npy": npy(np.ones(2, np.float32)), "b.npy": npy(np.ones(3))})
    with pytest.raises(sb.Error, match=r"'a' has float32.*'b' has float64.*dtype="):
        batch_of(shard)
    assert batch_of(shard, {"x": sb.Array("npy", dtype="float16")})["x"].tolist() == [[1, 1, 0], [1, 1, 1]]


def test_token_counts_are_cached_per_tokenizer_and_can_be_capped(tmp_path):
    shard = pack(tmp_path / "0.tar", {f"u{n}.txt": b"rare " * n for n in range(1, 9)})
    for repeats in (1, 2):
        vocabulary = {"rare": [7] * repeats}
        field = sb.Tokens(
            "txt",
            lambda text, known=vocabulary: [token for word in text.split() for token in known.get(word, ())],
            pad_value=-1,
        )
        batches = load(
            sb.BatchDataset(shard, {"ids": field}, max_frames=12, where=lambda table: table["ids_lens"] <= 6)
        )
        assert sorted(n for batch in batches for n in batch["ids_lens"].tolist()) == list(range(repeats, 7, repeats))
        assert all(
            batch["ids"].numel() <= 12 and (batch["ids"] == 7).sum() == batch["ids_lens"].sum() for batch in batches
        )


class Digits(sb.SequenceField):
    def decode(self, data):
        return np.array([[int(digit), 1] for digit in data.decode()], np.int16)


class Shout(sb.Field):
    def decode(self, data):
        return data.decode() + "!"


class Lying(Digits):
    def length(self, data):
        return 2


def test_custom_fields(tmp_path):
    shard = pack(tmp_path / "0.tar", {"a.txt": b"123", "b.txt": b"4"})
    batch = batch_of(shard, {"x": Digits("txt"), "loud": Shout("txt")}, chunking=2)
    assert (batch["x"][..., 0].tolist(), batch["loud"]) == ([[1, 2], [3, 0], [4, 0]], ["123!", "123!", "4!"])
    assert batch_of(shard, {"x": Digits("txt")})["x"].shape == (2, 3, 2)
    with pytest.raises(sb.Error, match=r"example 'a'.*the index says 2"):
        batch_of(shard, {"x": Lying("txt")})


def video(count):
    out = io.BytesIO()
    with av.open(out, "w", "matroska") as container:
        stream = container.add_stream("ffv1", 10, width=16, height=8, pix_fmt="bgr0")
        for shade in range(count):
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(np.full((8, 16, 3), shade + 1, np.uint8), format="rgb24"))
            )
        container.mux(stream.encode())
    return out.getvalue()


def test_images_and_video(tmp_path, monkeypatch):
    PIL.Image.new("RGB", (5, 4), (1, 2, 3)).save(picture := io.BytesIO(), "PNG")
    shard = pack(
        tmp_path / "0.tar",
        {"a.png": picture.getvalue(), "a.mkv": video(3), "b.png": picture.getvalue(), "b.mkv": video(2)},
    )
    batch = batch_of(shard, max_duration=1)
    assert batch["image"].tolist() == [[[[1, 2, 3]] * 5] * 4] * 2
    assert (batch["video"].shape, batch["video"][:, :, 0, 0, 0].tolist()) == ((2, 3, 3, 8, 16), [[1, 2, 3], [1, 2, 0]])
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(sb.MissingExtraError, match="'image' extra"):
        batch_of(shard, on_error="skip")
