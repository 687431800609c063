"""The index beside a shard, from its bytes to the batches. Mutations are given a right checksum."""

import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np
import xxhash

import streambatch as sb
from scripts.fuzz.leaves import mutated
from streambatch.corpus.sections import Section, Sections, pack, unpack
from streambatch.loading.dataset import BatchDataset

FORMATS = ("tar", "parquet")


@functools.cache
def index_path(format):
    folder = Path(tempfile.mkdtemp())
    examples = (
        {"key": f"u{n}", "x": np.ones((n + 1, 2)), "audio": (np.zeros(99), 8000), "text": "a", "n": n} for n in range(3)
    )
    sb.write(examples, folder, format=format)
    return folder / f".00000.{format}.sbindex"


@functools.cache
def sound_index(format):
    return index_path(format).read_bytes()


def seeds():
    raw = [bytes([number]) + sound_index(format)[:-8] for number, format in enumerate(FORMATS)]
    return [*raw, *(bytes([len(FORMATS) + number, 9, 0, 3]) for number in range(len(FORMATS)))]


def by_structure(index, data):
    """The index with its metadata or numbers changed."""
    parts, meta = unpack(index)
    distinct = list({id(part): part for part in parts.values()}.values())
    numbers = [
        {name: own.tolist() for name, own in part.columns.items() if isinstance(own, np.ndarray)} for part in distinct
    ]
    whole = mutated({"meta": meta, "parts": [part.meta for part in distinct], "numbers": numbers}, data)
    changed = {}
    for part, about, columns in zip(distinct, whole["parts"], whole["numbers"], strict=True):
        columns = {
            name: np.array(own, np.uint64 if "checksum" in name else np.int64, ndmin=1) for name, own in columns.items()
        }
        changed[id(part)] = Section({**part.columns, **columns}, about)
    return bytes(next(pack(Sections({name: changed[id(part)] for name, part in parts.items()}, whole["meta"]))))


def parse(data):
    if not data:
        return
    format = FORMATS[data[0] % len(FORMATS)]
    index = data[1:]
    if data[0] >= len(FORMATS):
        try:
            index = by_structure(sound_index(format), data[1:])
        except Exception:  # The mutation cannot be written.
            return
    path = index_path(format)
    path.write_bytes(index + xxhash.xxh3_64_digest(index))
    cache = path.with_name(".cache")
    shutil.rmtree(cache, ignore_errors=True)
    list(BatchDataset(path.parent, max_cuts=2, cache_dir=cache, threads=1))
