"""streambatch convert"""

import argparse
import time
from collections.abc import Iterator
from typing import Any

from streambatch.cli.common import size_text
from streambatch.convert.corpus import REPORT, convert
from streambatch.convert.recode import Recoding
from streambatch.storage.files import public_name


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    began = time.perf_counter()
    summary = convert(
        arguments.sources,
        arguments.out,
        source_format=arguments.source_format,
        format=arguments.format,
        root=arguments.root,
        dots=arguments.dots,
        shard_bytes=arguments.shard_size,
        seed=None if arguments.no_shuffle else arguments.seed,
        recoding=Recoding(
            arguments.codec,
            arguments.rate,
            arguments.mono,
            arguments.fbank,
            arguments.keep_audio,
            arguments.max_seconds,
        ),
        skip_bad=arguments.skip_bad,
        allow_commands=arguments.allow_commands,
        jobs=arguments.jobs,
        ray=arguments.ray,
        storage_options=arguments.storage_options,
    )
    return {**summary, "out": public_name(arguments.out), "seconds": time.perf_counter() - began}


def show(result: dict[str, Any]) -> Iterator[str]:
    yield (
        f"Converted {result['examples']:,} examples ({result['source_format']}) into {len(result['shards']):,} "
        "shard(s), "
        f"{size_text(result['bytes'])}, in {result['seconds']:.1f} s: {result['out']}"
    )
    if result["skipped"]:
        yield f"Skipped {result['skipped']:,} bad example(s), listed in {result['out']}/{REPORT}"
    yield from (f"Note: {notice}" for notice in result["notices"])
