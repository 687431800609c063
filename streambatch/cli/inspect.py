"""streambatch inspect"""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np

from streambatch.arrays import Ints
from streambatch.cli.common import fields_of, hours_text, size_text, storage_of, table
from streambatch.corpus.corpus import Corpus
from streambatch.corpus.source import Source
from streambatch.corpus.summary import BlockSize
from streambatch.corpus.whole import whole_values
from streambatch.errors import ExampleError, OptionError
from streambatch.fields.audio import Audio
from streambatch.fields.base import Form
from streambatch.storage.files import public_name


def _value(corpus: Corpus, name: str, example: int) -> Any:
    (value,) = whole_values(next(corpus.find(name, np.array([example]))))
    if isinstance(value, np.ndarray):
        about = {"dtype": value.dtype.name, "shape": list(value.shape)}
        return about | (
            {"min": float(np.nanmin(value.real)), "max": float(np.nanmax(value.real))} if value.size else {}
        )
    if isinstance(value, ExampleError):
        return f"unreadable: {value}"
    return (
        f"{len(value):,} bytes"
        if isinstance(value, bytes)
        else value
        if isinstance(value, str | int | float | list | dict | None)
        else str(value)
    )


def _histogram(values: Ints) -> list[dict[str, float]]:
    # The longest thousandth gets a bar of its own, so that one outlier does not flatten the rest.
    low, high, most = values.min(), np.quantile(values, 0.999, method="higher"), values.max()
    edges = np.unique([*np.linspace(low, high, 11), most])
    edges = edges if len(edges) > 1 else np.repeat(edges, 2)
    return [
        {"from": float(a), "to": float(b), "count": int(n)}
        for a, b, n in zip(edges, edges[1:], np.histogram(values, edges)[0], strict=False)
    ]


def _code(corpus: Corpus, arguments: argparse.Namespace, limit: str) -> str:
    lines = []
    for name, field in corpus.fields.items():
        options = [repr(field.stored)]
        if isinstance(field, Audio):
            forms = list(corpus.outputs(name))
            options += [f"rate={int(field.rate or min(form.rate for form in forms))}"] * bool(
                field.rate or len({form.rate for form in forms}) > 1
            )
            options += ["channels=1"] * (len({form.shape for form in forms}) > 1 or arguments.mono)
            options += [f"bins={arguments.fbank}"] * bool(arguments.fbank)
        options += ["optional=True"] * (
            name in corpus.sequences and field.optional and not corpus.sources[0].lengths(name).all()
        )
        lines.append(f"        {name!r}: sb.{type(field).__name__}({', '.join(options)}),")
    shards = [public_name(pattern) for pattern in arguments.shards]
    given = repr(shards[0] if len(shards) == 1 else shards)
    if arguments.dots != "auto":
        given = f"sb.Source({given}, dots={arguments.dots!r})"
    extra = [f"    root={arguments.root!r},"] * bool(arguments.root) + ['    on_error="skip",'] * bool(
        len(corpus.sources[0].unusable())
    )
    head = [
        "import streambatch as sb",
        "",
        "dataset = sb.BatchDataset(",
        f"    {given},",
        "    fields={",
    ]
    return "\n".join(
        [*head, *lines, "    },", f"    {limit},", *extra, ")", "loader = sb.Loader(dataset, num_workers=2)"]
    )


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    storage = storage_of(arguments)
    corpus = Corpus([Source(arguments.shards, dots=arguments.dots)], fields_of(arguments), storage, BlockSize(), None)
    (source,) = corpus.sources
    if arguments.key is not None:
        if (example := corpus.numbers([arguments.key])[0]) < 0:
            raise OptionError(
                f"No example has the key {arguments.key!r}. The first keys are "
                f"{corpus.keys(np.arange(min(len(corpus), 3)))}."
            )
        return {
            "example": corpus.describe(example),
            "values": {name: _value(corpus, name, example) for name in corpus.fields},
        }
    (index,), fields, limit = corpus.index_tables(), {}, "max_cuts=64"
    result: dict[str, Any] = {
        "shards": len(source.main.files),
        "bytes": sum(file.size for file in source.main.files),
        "examples": len(corpus),
        "unreadable": len(source.unusable()),
        "keys": corpus.keys(np.arange(min(len(corpus), 3))),
    }
    for name, field in corpus.fields.items():
        about: dict[str, Any] = {"type": type(field).__name__, "stored": field.stored}
        if name in corpus.sequences and len(corpus):
            forms, lens, rate = list(corpus.outputs(name)) or [Form()], index[name], index.frame_rate(name)
            about |= {
                "dtypes": sorted({np.dtype(form.dtype or "f4").name for form in forms}),
                "frame_shapes": sorted({form.shape for form in forms}),
                "rates": np.unique(rate[rate > 0]).tolist(),
                "frames": {
                    "min": int(lens.min()),
                    "median": float(np.median(lens)),
                    "max": int(lens.max()),
                    "total": int(lens.sum()),
                },
            }
            seconds = lens / rate if rate.all() else None
            about["hours"] = None if seconds is None else float(seconds.sum() / 3600)
            if "histogram" not in result:
                result |= {
                    "lead": name,
                    "hours": about["hours"],
                    "unit": "frames" if seconds is None else "seconds",
                    "histogram": _histogram(lens if seconds is None else seconds),
                }
                limit = (
                    f"max_frames={{{name!r}: {max(20_000, int(lens.max()))}}}"
                    if seconds is None
                    else f"max_duration={max(200, int(seconds.max()) + 1)}"
                )
        elif len(corpus):
            about["first"] = _value(corpus, name, 0)
        fields[name] = about
    return {**result, "fields": fields, "code": _code(corpus, arguments, limit)}


def _summary(about: dict[str, Any]) -> str:
    if "frames" not in about:
        return f"first: {about.get('first')!r:.60}"
    shapes = " or ".join(str(("T", *shape)).replace("'", "") for shape in about["frame_shapes"])
    rates = f" at {' or '.join(f'{rate:g}' for rate in about['rates'])} Hz" if about["rates"] else ""
    return (
        f"{' or '.join(about['dtypes'])} {shapes}{rates}, T from {about['frames']['min']:,} to "
        f"{about['frames']['max']:,}"
    )


def show(result: dict[str, Any]) -> Iterator[str]:
    if "example" in result:
        yield result["example"]
        yield from table(list(result["values"].items()))
        return
    hours = f", {hours_text(result['hours'])}" if result.get("hours") else ""
    yield (
        f"{result['examples']:,} examples{hours}, in {result['shards']:,} shard(s) of {size_text(result['bytes'])}. "
        f"First keys: {result['keys']}"
    )
    if result["unreadable"]:
        yield f"{result['unreadable']:,} example(s) are unreadable. `streambatch check` lists them."
    yield "\nFields"
    yield from table(
        [(name, about["type"], repr(about["stored"]), _summary(about)) for name, about in result["fields"].items()]
    )
    if bars := result.get("histogram"):
        yield f"\nLengths of {result['lead']} in {result['unit']}"
        most = max(bar["count"] for bar in bars)
        yield from table(
            [
                (
                    f"{bar['from']:,.2f}",
                    "to",
                    f"{bar['to']:,.2f}",
                    f"{bar['count']:,}",
                    "#" * -(-bar["count"] * 40 // most),
                )
                for bar in bars
            ]
        )
    yield f"\nTo load them\n\n{result['code']}"
