"""streambatch inspect"""

import argparse
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from streambatch.arrays import AnyArray
from streambatch.cli.common import fields_of, hours_text, keeping_of, size_text, source_of, storage_of, table
from streambatch.convert.keeping import Keeping
from streambatch.corpus.corpus import Corpus, open_sources
from streambatch.corpus.shards import StoredShards
from streambatch.corpus.summary import BlockSize
from streambatch.corpus.table import IndexTable
from streambatch.corpus.whole import whole_values
from streambatch.errors import ExampleError, OptionError
from streambatch.fields.array import Array
from streambatch.fields.audio import Audio
from streambatch.fields.base import Field
from streambatch.formats.refs import NO_FORM
from streambatch.storage.files import public_name

_SHOWN_KEYS = 3
_BARS = 10
_BAR_WIDTH = 40
_SUGGESTED_SECONDS = 200
_SUGGESTED_FRAMES = 20_000


def _value(corpus: Corpus, name: str, example: int) -> Any:
    (value,) = whole_values(next(corpus.picks(name, np.array([example]))))
    if isinstance(value, np.ndarray):
        about: dict[str, Any] = {"dtype": value.dtype.name, "shape": list(value.shape)}
        if value.size:
            about |= {"min": float(np.nanmin(value.real)), "max": float(np.nanmax(value.real))}
        return about
    if isinstance(value, ExampleError):
        return f"unreadable: {value}"
    if isinstance(value, bytes):
        return f"{len(value):,} bytes"
    return value if isinstance(value, str | int | float | list | dict | None) else str(value)


def _first_keys(corpus: Corpus) -> list[str]:
    return corpus.keys(np.arange(min(len(corpus), _SHOWN_KEYS)))


def _example(corpus: Corpus, example: int) -> dict[str, Any]:
    values = {name: _value(corpus, name, example) for name in corpus.fields}
    return {"example": corpus.describe(example), "values": values}


def _one_example(corpus: Corpus, key: str) -> dict[str, Any]:
    example = next(corpus.examples_of(key), None)
    if example is None:
        raise OptionError(f"No example has the key {key!r}. The first keys are {_first_keys(corpus)}.")
    return _example(corpus, example)


def _histogram(values: AnyArray) -> list[dict[str, float]]:
    # The longest thousandth gets a bar of its own, so that one outlier does not flatten the rest.
    usual = np.quantile(values, 0.999, method="higher")
    edges = np.unique([*np.linspace(values.min(), usual, _BARS + 1), values.max()])
    if len(edges) == 1:
        edges = np.repeat(edges, 2)
    counts, _ = np.histogram(values, edges)
    bars = zip(edges, edges[1:], counts, strict=False)
    return [{"from": float(low), "to": float(high), "count": int(count)} for low, high, count in bars]


def _seconds(columns: IndexTable, name: str) -> AnyArray | None:
    rate = columns.frame_rate(name)
    return columns[name] / rate if rate.all() else None


def _about_sequence(corpus: Corpus, columns: IndexTable, name: str) -> dict[str, Any]:
    forms = list(corpus.outputs(name)) or [NO_FORM]
    lens = columns[name]
    rate = columns.frame_rate(name)
    seconds = _seconds(columns, name)
    return {
        "dtypes": sorted({np.dtype(form.dtype or "f4").name for form in forms}),
        "frame_shapes": sorted({form.shape for form in forms}),
        "rates": np.unique(rate[rate > 0]).tolist(),
        "frames": {
            "min": int(lens.min()),
            "median": float(np.median(lens)),
            "max": int(lens.max()),
            "total": int(lens.sum()),
        },
        "hours": None if seconds is None else float(seconds.sum() / 3600),
    }


def _about_field(corpus: Corpus, columns: IndexTable, name: str) -> dict[str, Any]:
    field = corpus.fields[name]
    about = {"type": type(field).__name__, "stored": field.stored}
    if not len(corpus):
        return about
    if name in corpus.sequences:
        return about | _about_sequence(corpus, columns, name)
    return about | {"first": _value(corpus, name, 0)}


def _limit_code(columns: IndexTable, lead: str | None) -> str:
    if lead is None:
        return "max_cuts=64"
    seconds = _seconds(columns, lead)
    if seconds is None:
        return f"max_frames={{{lead!r}: {max(_SUGGESTED_FRAMES, int(columns[lead].max()))}}}"
    return f"max_duration={max(_SUGGESTED_SECONDS, int(seconds.max()) + 1)}"


def _field_code(corpus: Corpus, name: str, arguments: argparse.Namespace) -> str:
    field = corpus.fields[name]
    options = [repr(field.stored)]
    if isinstance(field, Audio):
        rates = {form.rate for form in corpus.outputs(name)}
        if field.rate or len(rates) > 1:
            options.append(f"rate={int(field.rate or min(rates))}")
        if arguments.mono or len({form.shape for form in corpus.outputs(name)}) > 1:
            options.append("channels=1")
        if arguments.fbank:
            options.append(f"bins={arguments.fbank}")
    if isinstance(field, Array) and field.rate:
        options.append(f"rate={field.rate:g}")
    if isinstance(field, Array) and field.dtype:
        options.append(f"dtype={field.dtype.name!r}")
    if name in corpus.sequences and field.optional and not corpus.sources[0].lengths(name).all():
        options.append("optional=True")
    return f"sb.{type(field).__name__}({', '.join(options)})"


def _code(corpus: Corpus, arguments: argparse.Namespace, limit: str) -> str:
    shards = [public_name(pattern) for pattern in arguments.shards]
    given = repr(shards[0] if len(shards) == 1 else shards)
    source = source_of(arguments, arguments.shards)
    chosen = {name: getattr(source, name) for name in ("dots", "columns", "split", "format")}
    if options := [f"{name}={value!r}" for name, value in chosen.items() if value not in (None, "auto")]:
        given = f"sb.Source({given}, {', '.join(options)})"
    lines = ["import streambatch as sb", "", "dataset = sb.BatchDataset(", f"    {given},", "    fields={"]
    lines += [f"        {name!r}: {_field_code(corpus, name, arguments)}," for name in corpus.fields]
    lines += ["    },", f"    {limit},"]
    if arguments.root:
        lines.append(f"    root={arguments.root!r},")
    if len(corpus.sources[0].unusable()):
        lines.append('    on_error="skip",')
    lines += [")", "loader = sb.Loader(dataset, num_workers=2)"]
    return "\n".join(lines)


def _opened(arguments: argparse.Namespace, fields: dict[str, Field] | None) -> Corpus:
    source = source_of(arguments, arguments.shards)
    return Corpus(open_sources([source], fields, storage_of(arguments), BlockSize()), None)


def _as_kept(corpus: Corpus, keeping: Keeping) -> dict[str, Field]:
    """The fields as a conversion with these options would give them."""
    keeping.check(corpus.fields, [name for name, field in corpus.fields.items() if isinstance(field, Array)])
    fields = {name: field for name, field in corpus.fields.items() if keeping.keeps(name)}
    for name, field in fields.items():
        if isinstance(field, Array):
            stored = np.dtype(next(iter(corpus.outputs(name)), NO_FORM).dtype or "f4")
            dtype = keeping.dtype_of(name, stored)
            fields[name] = Array(field.stored, dtype=dtype, rate=keeping.rates.get(name), optional=field.optional)
    return fields


def _examples(corpus: Corpus) -> list[dict[str, Any]]:
    """The first, the last and one between."""
    examples = np.unique(np.linspace(0, len(corpus) - 1, min(len(corpus), _SHOWN_KEYS)).astype(np.int64))
    return [_example(corpus, example) for example in examples.tolist()]


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    corpus = _opened(arguments, fields_of(arguments))
    keeping = keeping_of(arguments)
    left_out = [name for name in corpus.fields if not keeping.keeps(name)]
    if keeping != Keeping():
        corpus = _opened(arguments, _as_kept(corpus, keeping))
    shards = corpus.sources[0].main.shards
    assert isinstance(shards, StoredShards)
    if arguments.key is not None:
        return _one_example(corpus, arguments.key)
    (columns,) = corpus.index_tables()
    fields = {name: _about_field(corpus, columns, name) for name in corpus.fields}
    result: dict[str, Any] = {
        "format": shards.format,
        "fates": {**shards.report.fates, **{f"field {name!r}": "left out by --only" for name in left_out}},
        "notices": [*shards.report.notices, *shards.report.lacks],
        "shown": _examples(corpus),
        "shards": len(corpus.files),
        "bytes": sum(file.size for file in corpus.files),
        "examples": len(corpus),
        "unreadable": len(corpus.sources[0].unusable()),
        "keys": _first_keys(corpus),
    }
    lead = next(iter(corpus.sequences), None) if len(corpus) else None
    if lead:
        seconds = _seconds(columns, lead)
        result |= {
            "lead": lead,
            "hours": fields[lead]["hours"],
            "unit": "frames" if seconds is None else "seconds",
            "histogram": _histogram(columns[lead] if seconds is None else seconds),
        }
    return {**result, "fields": fields, "code": _code(corpus, arguments, _limit_code(columns, lead))}


def _summary(about: dict[str, Any]) -> str:
    if "frames" not in about:
        return f"first: {about.get('first')!r:.60}"
    dtypes = " or ".join(about["dtypes"])
    shapes = " or ".join(str(("T", *shape)).replace("'", "") for shape in about["frame_shapes"])
    rates = f" at {' or '.join(f'{rate:g}' for rate in about['rates'])} Hz" if about["rates"] else ""
    frames = about["frames"]
    return f"{dtypes} {shapes}{rates}, T from {frames['min']:,} to {frames['max']:,}"


def _bar_rows(bars: list[dict[str, Any]]) -> Iterator[tuple[str, ...]]:
    most = max(bar["count"] for bar in bars)
    for bar in bars:
        width = math.ceil(bar["count"] * _BAR_WIDTH / most)
        yield f"{bar['from']:,.2f}", "to", f"{bar['to']:,.2f}", f"{bar['count']:,}", "#" * width


def show(result: dict[str, Any]) -> Iterator[str]:
    if "example" in result:
        yield result["example"]
        yield from table(list(result["values"].items()))
        return
    hours = f", {hours_text(result['hours'])}" if result.get("hours") else ""
    stored = f"in {result['shards']:,} shard(s) of {size_text(result['bytes'])}"
    how = stored if result["format"] == "shards" else f"read as {result['format']}"
    yield f"{result['examples']:,} examples{hours}, {how}. First keys: {result['keys']}"
    for notice in result["notices"]:
        yield f"Note: {notice}"
    if result["unreadable"]:
        yield f"{result['unreadable']:,} example(s) are unreadable. `streambatch check` lists them."
    if result["fates"]:
        yield "\nWhat becomes of each column and file"
        yield from table(list(result["fates"].items()))
    for example in result["shown"]:
        yield f"\n{example['example']}"
        yield from table([(name, f"{value!r:.200}") for name, value in example["values"].items()])
    yield "\nFields"
    fields = result["fields"].items()
    yield from table([(name, about["type"], repr(about["stored"]), _summary(about)) for name, about in fields])
    if bars := result.get("histogram"):
        yield f"\nLengths of {result['lead']} in {result['unit']}"
        yield from table(list(_bar_rows(bars)))
    yield f"\nTo load them\n\n{result['code']}"
