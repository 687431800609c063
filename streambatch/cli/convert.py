"""streambatch convert"""

import argparse
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from streambatch.cli.common import intake_of, keeping_of, size_text
from streambatch.convert.corpus import convert
from streambatch.convert.recode import Recoding
from streambatch.convert.writer import REPORT
from streambatch.storage.files import public_name


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    began = time.perf_counter()
    recoding = Recoding(
        codec=arguments.codec,
        rate=arguments.rate,
        mono=arguments.mono,
        fbank=arguments.fbank,
        keep_audio=arguments.keep_audio,
        max_seconds=arguments.max_seconds,
    )
    summary = convert(
        arguments.sources,
        arguments.out,
        intake=replace(intake_of(arguments), allow_commands=arguments.allow_commands),
        format=arguments.format,
        dots=arguments.dots,
        shard_bytes=arguments.shard_size,
        seed=None if arguments.no_shuffle else arguments.seed,
        recoding=recoding,
        skip_bad=arguments.skip_bad,
        keeping=keeping_of(arguments),
        jobs=arguments.jobs,
        ray=arguments.ray,
        storage_options=arguments.storage_options,
    )
    return {**summary, "out": public_name(arguments.out), "seconds": time.perf_counter() - began}


def show(result: dict[str, Any]) -> Iterator[str]:
    examples = f"{result['examples']:,} examples ({result['source_format']})"
    shards = f"{len(result['shards']):,} shard(s), {size_text(result['bytes'])}"
    yield f"Converted {examples} into {shards}, in {result['seconds']:.1f} s: {result['out']}"
    if result["skipped"]:
        yield f"Skipped {result['skipped']:,} bad example(s), listed in {result['out']}/{REPORT}"
    for notice in result["notices"]:
        yield f"Note: {notice}"
