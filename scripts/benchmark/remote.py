"""FLAC tar from servers on loopback, behind a relay that delays each request by 30 ms.

The S3 row needs SeaweedFS's `weed` on the PATH. The server shares the cores with the readers.
"""

import asyncio
import contextlib
import multiprocessing
import os
import shutil
import socket
import subprocess
import tempfile
import time
from functools import partial

import s3fs

import streambatch as sb
from scripts.benchmark.timing import HandBatched, epoch, forked, from_tar, seconds
from scripts.faulty_server import serving

COLUMNS = (
    "store",
    "epoch",
    "local",
    "webdataset over HTTP",
    "first batch",
    "requests per GB",
    "bytes / corpus",
    "the same at 8 x 8 readers",
)
KEYS = {"key": "dummy", "secret": "dummy"}
BUDGET = 3_200_000


def _relay(listener, port, counts):
    async def pump(reader, writer, asking):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                counts[0 if asking else 1] += data.startswith((b"GET", b"HEAD")) if asking else len(data)
                await asyncio.sleep(0.03) if asking else None
                writer.write(data)
                await writer.drain()
        writer.close()

    async def connect(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 20)
        await asyncio.gather(pump(reader, far_writer, True), pump(far_reader, writer, False))

    async def run():
        await (await asyncio.start_server(connect, sock=listener, limit=1 << 20)).serve_forever()

    asyncio.run(run())


@contextlib.contextmanager
def delayed(port):
    """The relay's URL, and its counts of requests and of bytes sent back."""
    context = multiprocessing.get_context("fork")
    counts = context.RawArray("q", 2)
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        (relay := context.Process(target=_relay, args=(listener, port, counts))).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", counts
        finally:
            relay.kill()


def upload(folder, port):
    for _ in range(100):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            break
        time.sleep(0.3)
    files = s3fs.S3FileSystem(endpoint_url=f"http://127.0.0.1:{port}", **KEYS)
    files.mkdir("bucket")
    for path in folder.iterdir():
        files.pipe(f"bucket/{path.name}", path.read_bytes())


@contextlib.contextmanager
def seaweed(folder):
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(8)]
    names = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    with tempfile.TemporaryDirectory() as data:
        command = [
            "weed",
            "server",
            "-s3",
            f"-dir={data}",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
            "-s3.port.iceberg=0",
            *map("{}={}".format, names, ports),
        ]
        keys = {"AWS_ACCESS_KEY_ID": KEYS["key"], "AWS_SECRET_ACCESS_KEY": KEYS["secret"]}
        server = subprocess.Popen(
            command, cwd=data, env=os.environ | keys, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        try:
            forked(lambda: upload(folder, ports[0]))
            yield ports[0]
        finally:
            server.kill()
            server.wait()


def measure(corpora, s3):
    if s3 and not shutil.which("weed"):
        return ["needs weed"]
    folder = corpora.audio("read")
    names = sorted(path.name for path in folder.glob("*.tar"))
    size = sum(path.stat().st_size for path in folder.glob("*.tar"))
    make = partial(sb.BatchDataset, fields={"x": sb.Audio("flac")}, max_frames=BUDGET)
    with (seaweed if s3 else serving)(folder) as server, delayed(server if s3 else server.server_port) as (url, counts):
        urls = [f"{url}/bucket/{name}" for name in names]
        if s3:  # webdataset fetches with curl, which needs signed URLs.
            sign = partial(s3fs.S3FileSystem, endpoint_url=url, **KEYS)
            urls = forked(lambda: [sign().url(f"bucket/{name}") for name in names])
        ours = (
            partial(make, "s3://bucket", storage_options={"endpoint_url": url, **KEYS}) if s3 else partial(make, urls)
        )
        epoch(ours, 0, repeats=1)
        counts[:] = 0, 0
        spent = epoch(ours, 2, repeats=1)
        requests, fetched = counts
        spent = min(spent, *(epoch(ours, workers) for workers in (0, 2)))
        first = forked(lambda: seconds(lambda: next(iter(ours()))))

        def many():
            datasets = [ours(rank=rank, world_size=64) for rank in range(64)]
            counts[1] = 0
            return sum(len(list(dataset)) for dataset in datasets) and counts[1]

        peer = min(epoch(lambda: HandBatched(from_tar(urls, "flac"), BUDGET), workers, repeats=1) for workers in (0, 2))
        local = min(epoch(partial(make, folder), workers, folder) for workers in (0, 2))
        return spent, local, peer, first, round(requests / size * 2**30), fetched / size, forked(many) / size


def rows(corpora):
    yield "HTTP", partial(measure, corpora, False)
    yield "S3 (SeaweedFS)", partial(measure, corpora, True)
