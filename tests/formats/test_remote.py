import itertools
import json
import traceback

import pytest

import streambatch as sb
from scripts.faulty_server import serving
from streambatch.cli.main import main
from tests.corpora import (
    check_rows,
    encoded,
    load,
    once,
    pack,
    same_batches,
    seen,
    signal,
    some_lengths,
    write_audio,
    write_features,
)

QUICK = {"timeout": 0.3, "retries": 3}


@pytest.fixture(scope="module", params=["tar", "parquet"])
def corpus(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("remote")
    write_features(folder, some_lengths(90), 150, format=request.param, shard_examples=30)
    return folder, f"0000{{0..2}}.{request.param}"


def remote(server, pattern, **options):
    return sb.BatchDataset(f"{server.url}/{pattern}", **{"max_frames": 300, "storage_options": QUICK, **options})


@pytest.mark.parametrize("faults", [[None], [503, None, "short", None], ["no range"], [None] * 9 + ["stall"]], ids=str)
def test_faulty_servers_give_the_local_batches(corpus, faults):
    with serving(corpus[0]) as server:
        server.fault = itertools.cycle(faults).__next__
        options = {"storage_options": {**QUICK, "retries": 9}}
        same_batches(load(remote(server, corpus[1], **options), 2), load(sb.BatchDataset(corpus[0], max_frames=300), 2))
        assert seen(remote(server, corpus[1], stream=True, **options)) == once(90)


def test_shards_with_no_index_are_indexed_once(tmp_path):
    pack(tmp_path / "0.tar.gz", {f"u{n}.flac": encoded(signal(999, n)) for n in range(5)}, "w:gz")
    with serving(tmp_path) as server:
        same_batches(
            list(remote(server, "0.tar.gz", max_frames=2000)), list(sb.BatchDataset(tmp_path, max_frames=2000))
        )
        server.log.clear()
        assert seen(remote(server, "0.tar.gz", max_frames=2000)) == once(5)
        assert sum(size for _, size in server.log) < 10


def test_a_short_body_goes_on_from_its_offset(tmp_path):
    write_audio(tmp_path, [400_000])
    with serving(tmp_path) as server:
        dataset = remote(server, "00000.tar", max_frames=10**6)
        server.log.clear()
        server.fault = iter(["short"] * 6 + [None] * 9).__next__
        assert next(iter(dataset))["audio"][0].tolist() == signal(400_000).tolist()
        assert sum(size for _, size in server.log) < (tmp_path / "00000.tar").stat().st_size


@pytest.mark.parametrize("fault", [503, 403])
def test_retries_that_run_out_are_an_error_that_keeps_secrets(corpus, fault, tmp_path):
    secret = "sig" + "nature123"
    with serving(corpus[0]) as server:
        url = f"{server.url.replace('//', f'//me:{secret}@')}/{corpus[1]}?X-Amz-Signature={secret}"
        loader = sb.Loader(
            sb.BatchDataset(url, max_frames=300, on_error="skip", storage_options={"retries": 1}, cache_dir=tmp_path)
        )
        server.fault = lambda: fault
        with pytest.raises(sb.ShardError, match=rf"example 'u\d+'.*HTTP {fault}") as caught:
            list(loader)
    shown = "".join(traceback.format_exception(caught.value)) + repr(loader.dataset) + json.dumps(loader.state_dict())
    assert secret not in shown and not any(
        secret.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    )


def test_an_object_that_changes_is_an_error(tmp_path):
    write_features(tmp_path, some_lengths(20), 150)
    with serving(tmp_path) as server:
        dataset = remote(server, "00000.tar")
        (tmp_path / "00000.tar").write_bytes(bytes((tmp_path / "00000.tar").stat().st_size))
        with pytest.raises(sb.ShardError, match="rewritten"):
            list(dataset)


def test_64_readers_fetch_the_corpus_about_once(tmp_path):
    write_audio(tmp_path, some_lengths(400, low=8000, high=30_000), shard_examples=100)
    with serving(tmp_path) as server:
        ranks = [remote(server, "0000{0..3}.tar", max_frames=60_000, rank=rank, world_size=64) for rank in range(64)]
        server.log.clear()
        assert seen(batch for dataset in ranks for batch in dataset) == once(400)
        assert sum(size for _, size in server.log) <= 1.1 * sum(path.stat().st_size for path in tmp_path.glob("*.tar"))


@pytest.mark.parametrize("codec", ["WAV", "FLAC"])
def test_a_crop_fetches_only_its_part(tmp_path, codec):
    write_audio(tmp_path, [6_000_000], codec=codec)
    with serving(tmp_path) as server:
        dataset = remote(server, "00000.tar", max_frames=16_000, chunking=sb.RandomCrop(16_000))
        server.log.clear()
        (batch,) = dataset
        assert batch["audio"][0].tolist() == signal(6_000_000)[batch["starts"][0] :][:16_000].tolist()
        assert sum(size for _, size in server.log) < 1_000_000


def test_the_disk_cache_saves_requests_and_keeps_to_its_cap(tmp_path):
    write_features(tmp_path / "data", some_lengths(300), 300, shard_examples=100)
    with serving(tmp_path / "data") as server:
        for cap in (50 << 20, 3 << 20):
            dataset = remote(server, "0000{0..2}.tar", cache_bytes=cap, cache_dir=tmp_path / str(cap))
            load(dataset, 2)
            server.log.clear()
            dataset.set_epoch(1)
            for batch in load(dataset, 2):
                check_rows(batch, 300)
            assert bool(server.log) == (cap < 10 << 20)
            assert 0 < sum(path.stat().st_size for path in (tmp_path / str(cap) / "payload").iterdir()) <= cap


@pytest.fixture(scope="module")
def s3():
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    options = {"endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}", "key": "dummy", "secret": "dummy"}
    files = s3fs.S3FileSystem(**options, skip_instance_cache=True)
    files.mkdir("bucket")
    yield options, files
    server.stop()


def test_converting_to_s3_and_reading_from_it(corpus, s3, tmp_path):
    (options, files), format = s3, corpus[1].rpartition(".")[2]
    url = f"s3://bucket/{format}"
    for out in (url, tmp_path):
        assert (
            main(
                [
                    "convert",
                    str(corpus[0]),
                    str(out),
                    "--format",
                    format,
                    "--shard-size",
                    "600k",
                    "--storage-options",
                    json.dumps(options),
                ]
            )
            == 0
        )
    for spelling in (url, f"{url}/*.{format}"):
        dataset = sb.BatchDataset(spelling, max_frames=300, storage_options=options)
        same_batches(load(dataset, 2), load(sb.BatchDataset(tmp_path, max_frames=300), 2))
    files.pipe(f"{url}/00001.{format}", bytes(files.size(f"{url}/00001.{format}")))
    with pytest.raises(sb.ShardError, match="rewritten"):
        list(dataset)
    with pytest.raises(sb.ShardError, match="No shards match"):
        sb.BatchDataset("s3://bucket/nothing", max_frames=300, storage_options=options)


def test_any_fsspec_scheme_will_do():
    write_features("memory://corpus", some_lengths(30))
    assert seen(sb.BatchDataset("memory://corpus", max_cuts=4)) == once(30)
