"""Seconds for the commands, beside a peer or the floor. Each side's imports are done before the clock starts."""

import contextlib
import io
import itertools
import multiprocessing
import resource
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import webdataset

import streambatch.cli.check
import streambatch.cli.convert
import streambatch.cli.index  # noqa: F401
from scripts.benchmark.timing import decode_audio, forked, seconds, warm
from streambatch.cli.main import main

COLUMNS = ("command", "streambatch", "beside", "its seconds", "ratio")


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        assert main(list(map(str, arguments))) == 0


def in_scratch(work, source):
    with tempfile.TemporaryDirectory(dir=source.parent) as folder:
        warm(source)
        return forked(lambda: seconds(lambda: work(Path(folder))))


def race(source, ours, name, theirs):
    ours, theirs = (min(in_scratch(work, source) for _ in range(3)) for work in (ours, theirs))
    return ours, name, theirs, f"{theirs / ours:.1f}x"


def shard_writer(paths, out):
    with webdataset.ShardWriter(f"{out}-%05d.tar", maxsize=50e6, verbose=0) as sink:
        for path in paths:
            sink.write({"__key__": path.stem, "flac": path.read_bytes(), "txt": "some words"})


def two(work, halves):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.starmap(work, halves)


def converting(corpora, peer, format="tar"):
    files = corpora.files("read")
    paths = sorted(files.glob("*.flac"))
    cuts = corpora.cuts("read")
    theirs = {
        "ShardWriter, 2 processes": lambda out: two(
            shard_writer, [(paths[half::2], out / str(half)) for half in (0, 1)]
        ),
        "Shar export, 2 processes": lambda out: cuts.to_shar(
            out, {"recording": "original"}, shard_size=200, num_jobs=2
        ),
        "`cp -r`": lambda out: subprocess.run(["cp", "-r", "--reflink=never", files, out], check=True),
    }[peer]
    return race(
        files,
        lambda out: command("convert", files, out, "--shard-size", "50MB", "-j", 2, "--format", format),
        peer,
        theirs,
    )


def read_tars(paths, decode=None):
    for sample in webdataset.WebDataset(list(map(str, paths)), shardshuffle=False):
        if decode:
            decode(sample["flac"])


def indexing(shards):
    def ours(out):
        for path in shards.glob("*.tar"):
            (out / path.name).symlink_to(path)
        command("index", out, "-j", 1)

    return race(shards, ours, "one webdataset pass", lambda _: read_tars(shards.glob("*.tar")))


def checking(shards):
    paths = sorted(shards.glob("*.tar"))
    return race(
        shards,
        lambda _: command("check", shards),
        "decoding in 2 processes",
        lambda _: two(read_tars, [(paths[half::2], decode_audio) for half in (0, 1)]),
    )


def long_manifest(corpora, lines):
    files = corpora.made(
        "blip", lambda out: shutil.copy(min(corpora.files("clips", "wav").glob("*.wav")), out / "a.wav")
    )
    with (files / "a.wav").open("r+b") as clip:  # 100 samples, so that the listing is what takes the time.
        clip.truncate(244)
        clip.seek(40)
        clip.write((200).to_bytes(4, "little"))

    def work(out):
        with (out / "list.csv").open("w") as manifest:
            manifest.writelines(itertools.chain(["id,path,text\n"], (f"u{n},a.wav,some words\n" for n in range(lines))))
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        spent = seconds(lambda: command("convert", out / "list.csv", out / "shards", "--root", files))
        return spent, f"peak memory +{(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024} MB", "", ""

    with tempfile.TemporaryDirectory(dir=files.parent) as folder:
        return forked(lambda: work(Path(folder)))


def process(*arguments):
    run = partial(subprocess.run, stdout=subprocess.DEVNULL, check=True)
    return (
        min(seconds(lambda: run([sys.executable, "-m", "streambatch", *arguments])) for _ in range(2)),
        "a whole new process",
        "",
        "",
    )


def rows(corpora):
    for peer in ("ShardWriter, 2 processes", "Shar export, 2 processes", "`cp -r`"):
        yield "`convert` FLAC to tar", partial(converting, corpora, peer)
    yield "`convert` FLAC to Parquet", partial(converting, corpora, "`cp -r`", "parquet")
    yield "`index` FLAC, 1 process", lambda: indexing(corpora.audio("read"))
    yield "`index` WAV clips, 1 process", lambda: indexing(corpora.audio("clips", "wav"))
    yield "`check` FLAC", lambda: checking(corpora.audio("read"))
    yield "`--help`", partial(process, "plan", "--help")
    yield "`inspect`", lambda: process("inspect", corpora.audio("clips", "wav"))
    yield "`plan`", lambda: process("plan", corpora.audio("clips", "wav"), "--max-duration", "200")
    for lines in (100_000, 1_000_000):
        yield f"`convert` {lines:,} lines", partial(long_manifest, corpora, lines)
