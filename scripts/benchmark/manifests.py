"""Corpora that are read as they lie, beside Lhotse on the same files and beside our own tar.

Epochs are at the best of 0 and 2 workers. Lhotse gets its cuts ready made, and ours are indexed.
"""

import json
import shutil
from functools import partial

from lhotse import CutSet, Recording
from lhotse.dataset import DynamicBucketingSampler
from lhotse.dataset.collation import collate_audio
from torch.utils.data import DataLoader

import streambatch as sb
from scripts.benchmark.speech import Steps
from scripts.benchmark.timing import epoch, forked, seconds

COLUMNS = ("corpus", "first start", "later start", "epoch", "Lhotse", "ratio", "our tar", "ours / tar")

_SEGMENT_SECONDS = 10
_MANY_FILES = 20_000


def ours(source, **options):
    return sb.BatchDataset(source, {"x": sb.Audio(), "text": sb.Text()}, max_duration=200, **options)


def best(make, *folders, loader=DataLoader):
    return min(epoch(make, workers, *folders, repeats=3, loader=loader) for workers in (0, 2))


def lhotse_loader(cuts, batch_size, num_workers):
    bins = [6, 9, 12, 14, 16, 18]
    sampler = DynamicBucketingSampler(cuts, max_duration=200, shuffle=True, buffer_size=1000, duration_bins=bins)
    return DataLoader(Steps(collate_audio), sampler=sampler, batch_size=batch_size, num_workers=num_workers)


def starts(corpora, manifest):
    """Seconds to the first batch, with an empty cache and then with what that left."""
    cache = corpora.folder / "empty-cache"
    shutil.rmtree(cache, ignore_errors=True)
    return [forked(lambda: seconds(lambda: next(iter(ours(manifest, cache_dir=cache))))) for _ in range(2)]


def race(corpora, manifest, cuts, shards, folder):
    ours(manifest)
    in_place = best(partial(ours, manifest), folder)
    peer = best(lambda: cuts, folder, loader=lhotse_loader)
    tar = best(partial(ours, shards), shards)
    return *starts(corpora, manifest), in_place, peer, f"{peer / in_place:.1f}x", tar, f"{in_place / tar:.2f}"


def loose(corpora, shape, codec):
    folder = corpora.files(shape, codec)
    return race(corpora, folder, corpora.cuts(shape, codec).to_eager(), corpora.audio(shape, codec), folder)


def segments(corpora, codec):
    from streambatch.convert.corpus import convert

    folder = corpora.files("hours", codec)
    paths = sorted(folder.glob(f"*.{codec}"))

    def make(out):
        with (out / "manifest.json").open("w") as manifest:
            for path in paths:
                for offset in range(0, 3600, _SEGMENT_SECONDS):
                    row = {"audio_filepath": str(path), "offset": offset, "duration": _SEGMENT_SECONDS, "text": "words"}
                    print(json.dumps(row), file=manifest)

    manifest = corpora.made(f"segments-{codec}", make) / "manifest.json"
    shards = corpora.made(f"segments-{codec}-tar", lambda out: convert([manifest], out))
    cuts = CutSet.from_cuts(Recording.from_file(path).to_cut() for path in paths).cut_into_windows(_SEGMENT_SECONDS)
    return race(corpora, manifest, cuts.to_eager(), shards, folder)


def million(corpora):
    """Each line names a file of its own. Those are links to a few clips."""
    clips = sorted(corpora.files("clips", "flac").glob("*.flac"))

    def make(out):
        with (out / "manifest.json").open("w") as manifest:
            for number in range(int(1_000_000 * corpora.scale)):
                name = f"{number // _MANY_FILES}/u{number}.flac"
                if number % _MANY_FILES == 0:
                    (out / name).parent.mkdir()
                (out / name).hardlink_to(clips[number % len(clips)])
                print(json.dumps({"audio": name, "text": f"the words of line {number}"}), file=manifest)

    return *starts(corpora, corpora.made("million", make) / "manifest.json"), *[""] * 5


def rows(corpora):
    yield "FLAC files", partial(loose, corpora, "read", "flac")
    yield "one-second WAV files", partial(loose, corpora, "clips", "wav")
    yield "10 s segments of hour-long FLAC", partial(segments, corpora, "flac")
    yield "a million lines", partial(million, corpora)
