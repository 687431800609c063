"""Pins a release: writes tiny shards, indexes and states with it, and the hashes of the batches that it gives.

usage: PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/release/record.py tests/release/NAME
"""

import io
import json
import sys
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from cases import CASES, fresh_hashes, resumed_hashes, saved_state

import streambatch as sb
from streambatch.cli.main import main


def examples(prefix, count):
    for n in range(count):
        length = n * 17 % 37 + 2
        yield {
            "key": f"{prefix}{n}",
            "x": np.arange(length * 2, dtype=np.float32).reshape(length, 2) + n,
            "y": np.full(length, n, np.int32),
            "text": f"text {n}",
            "speaker": f"s{n % 3}",
            "n": n,
        }


def clips():
    for n in range(24):
        samples = (np.arange(400 + n * 131 % 900) * (n + 1) % 512 - 256) / np.float32(1024)
        yield {"key": f"a{n}", "audio": (samples.astype(np.float32), 8000), "text": f"clip {n}"}


def write_dotted_tar(path):
    """Each example has a twin whose key has one more dotted word."""
    with tarfile.open(path, "w") as tar:
        for example in examples("d", 12):
            for key, frames in ((example["key"], example["x"]), (f"{example['key']}.slow", -example["x"])):
                np.save(array := io.BytesIO(), frames)
                for name, data in ((f"{key}.npy", array.getvalue()), (f"{key}.txt", key.encode())):
                    member = tarfile.TarInfo(name)
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))


def write_other_parquet(folder):
    """Rows that are large enough to be read by page: compressed in one file, and with page checksums in the other."""
    for number, settings in enumerate([{"compression": "zstd"}, {"compression": "none", "write_page_checksum": True}]):
        rows = [np.full((5 + n % 4, 128), n, np.float32).tolist() for n in range(12)]
        columns = {"id": [f"p{number}-{n}" for n in range(12)], "x": pa.array(rows, pa.list_(pa.list_(pa.float32())))}
        paging = {"use_dictionary": False, "row_group_size": 4, "data_page_size": 4000, "write_batch_size": 64}
        pq.write_table(pa.table(columns), folder / f"{number}.parquet", **paging, **settings)


def write_corpora(folder):
    sb.write(examples("u", 48), folder / "own-tar", shard_examples=20, rates={"x": 100, "y": 100})
    sb.write(examples("v", 40), folder / "own-parquet", format="parquet", shard_examples=25, rates={"x": 100, "y": 100})
    sb.write(clips(), folder / "audio", shard_examples=12)
    sb.write(({"key": word, "text": word} for word in ("apple", "notice", "zebra")), folder / "words")
    (folder / "dotted-tar").mkdir()
    write_dotted_tar(folder / "dotted-tar" / "0.tar")
    (folder / "other-parquet").mkdir()
    write_other_parquet(folder / "other-parquet")
    main(["index", str(folder / "dotted-tar"), str(folder / "other-parquet")])
    lines = (json.dumps({"id": f"u{n}", "text": "new" + " word" * (n % 5)}) + "\n" for n in range(48))
    (folder / "new_text.jsonl").write_text("".join(lines))


def record(folder):
    write_corpora(folder)
    pinned = {}
    for name, case in CASES.items():
        state = saved_state(case, folder)
        pinned[name] = {
            "state": state,
            "fresh": fresh_hashes(case, folder),
            "resumed": resumed_hashes(case, folder, json.loads(json.dumps(state))),
        }
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in pinned.items())
    (folder / "pinned.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
