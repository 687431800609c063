"""Generated corpora. Peers and streambatch read the same files wherever both can."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

import streambatch as sb

# Examples, the range of their seconds, and examples in a shard.
SHAPES = {
    "read": (1200, (2, 20), 200),
    "small": (60, (2, 20), 200),
    "clips": (12_000, (0.6, 1.4), 3000),
    "many": (3000, (1, 4), 3),
    "one": (1200, (2, 20), 10**5),
    "lossy": (240, (3, 9), 60),
    "hours": (2, (3600, 3600), 1),
    "noise": (30, (5, 30), 100),
}
CODECS = {
    "flac": ("FLAC", None, 16_000),
    "wav": ("WAV", None, 16_000),
    "mp3": ("MP3", None, 48_000),
    "opus": ("OGG", "OPUS", 48_000),
}


class Corpora:
    def __init__(self, folder, seed, scale):
        self.folder = folder / f"seed{seed}-scale{scale:g}"
        self.seed = seed
        self.scale = scale

    def made(self, name, make):
        path = self.folder / name
        partial = self.folder / f"{name}.partial"
        if not path.exists():
            partial.mkdir(parents=True, exist_ok=True)
            make(partial)
            partial.rename(path)
        return path

    def seconds(self, shape):
        count, (low, high), _ = SHAPES[shape]
        return np.random.default_rng(self.seed).triangular(low, high, high + 1e-9, max(int(count * self.scale), 2))

    def voice(self):
        """A minute of low-passed noise in syllables, which FLAC packs about as well as speech."""
        rng = np.random.default_rng(self.seed)
        return np.convolve(rng.normal(0, 0.01, 960_000), np.hanning(6), "same") * (
            1.1 + np.sin(np.arange(960_000) / 900)
        ) + rng.normal(0, 5e-4, 960_000)

    def _recordings(self, shape, codec):
        container, subtype, rate = CODECS[codec]
        voice = (self.voice() * 32768).astype(np.int16)
        for number, seconds in enumerate(self.seconds(shape)):
            out = io.BytesIO()
            soundfile.write(out, np.resize(voice[number * 37 :], int(seconds * rate)), rate, subtype, format=container)
            yield {"key": f"u{number}", "audio": out.getvalue(), "text": "some words"}

    def audio(self, shape, codec="flac", format="tar"):
        return self.made(
            f"{shape}-{codec}-{format}",
            lambda out: sb.write(self._recordings(shape, codec), out, format=format, shard_examples=SHAPES[shape][2]),
        )

    def files(self, shape, codec="flac"):
        """Loose files, with a manifest."""

        def make(out):
            with (out / "metadata.jsonl").open("w") as manifest:
                for example in self._recordings(shape, codec):
                    (out / f"{example['key']}.{codec}").write_bytes(example["audio"])
                    print(json.dumps({"audio": f"{example['key']}.{codec}", "text": example["text"]}), file=manifest)

        return self.made(f"{shape}-{codec}-files", make)

    def cuts(self, shape, codec="flac"):
        from lhotse import CutSet, Recording

        return CutSet.from_cuts(
            Recording.from_file(path).to_cut() for path in sorted(self.files(shape, codec).glob(f"*.{codec}"))
        )

    def shar(self, shape, codec="flac"):
        size = min(SHAPES[shape][2], 200)
        return self.made(
            f"{shape}-{codec}-shar",
            lambda out: self.cuts(shape, codec).to_shar(out, {"recording": codec}, shard_size=size),
        )

    def features(self, shape, width=80, format="tar"):
        pool = np.random.default_rng(self.seed).standard_normal((4000, width), np.float32)
        rate = min(100, 16_000 / width)
        examples = (
            {"key": f"u{n}", "x": pool[n % 2000 :][: int(seconds * rate)]}
            for n, seconds in enumerate(self.seconds(shape))
        )
        return self.made(
            f"{shape}-{width}-{format}",
            lambda out: sb.write(examples, out, format=format, shard_examples=SHAPES[shape][2], shard_bytes=2**40),
        )

    def tokens(self):
        def make(out):
            rng = np.random.default_rng(self.seed)
            for shard in range(4):
                ends = np.cumsum([0, *rng.gamma(3, 12, int(60_000 * self.scale)).astype(int) + 1], dtype=np.int32)
                pq.write_table(
                    pa.table({"x": pa.ListArray.from_arrays(ends, rng.zipf(1.3, ends[-1]) % 50_000)}),
                    out / f"{shard}.parquet",
                    row_group_size=10_000,
                )

        return self.made("tokens", make)
