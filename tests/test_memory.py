"""The documented memory bound, as the peak resident size of a fresh process."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streambatch as sb
from tests.corpora import encoded, signal

WINDOW = 16 << 20
CODE_AND_ALLOCATORS = 64 << 20  # Pages of libraries that load on first use, and what malloc keeps.
EPOCH = """
import json, re, sys, torch, streambatch as sb
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
before = peak()
sizes = [(len(batch["keys"]), batch["audio"].nbytes) for batch in sb.BatchDataset(**json.loads(sys.argv[1]))]
print(sum(rows for rows, _ in sizes), max(size for _, size in sizes), peak() - before)
"""


def assert_bounded(folder, rows, **options):
    options |= {"shards": str(folder), "buffer_bytes": WINDOW}
    sb.BatchDataset(**options)  # Indexing is not part of the bound.
    output = subprocess.check_output([sys.executable, "-c", EPOCH, json.dumps(options)])
    found, batch, peak = map(int, output.split())
    assert found == rows and peak < 2 * WINDOW + 5 * batch + CODE_AND_ALLOCATORS


@pytest.mark.parametrize("stream", [False, True])
def test_compressed_parquet_twenty_times_the_buffer(tmp_path, stream):
    clip = encoded(signal(80_000), 16_000, "WAV")
    count = 20 * WINDOW // len(clip)
    table = pa.table({"audio": pa.StructArray.from_arrays([pa.array([clip] * count)], ["bytes"])})
    pq.write_table(
        table, tmp_path / "a.parquet", row_group_size=100, use_dictionary=False, compression="zstd", write_batch_size=1
    )
    assert_bounded(tmp_path, count, max_duration=50, stream=stream)


@pytest.mark.parametrize("stream", [False, True])
def test_one_second_clips_among_ten_minute_ones(tmp_path, stream):
    clips = [encoded(np.resize(signal(8000), 8000 * seconds), 8000, "WAV") for seconds in (1, 600)]
    sb.write(({"audio": clips[number % 100 == 0]} for number in range(3000)), tmp_path)
    assert_bounded(tmp_path, 3000, max_duration=600, stream=stream)
