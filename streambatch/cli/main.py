"""Parses the command line. Each command's module is imported only when it runs, so --help is instant."""

import argparse
import importlib
import json
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from streambatch import __version__
from streambatch.errors import Error, OptionError

_EXIT = "Exit status: 0 done, 1 bad or unreachable data, 2 a wrong option, 130 interrupted."
_DONE = 0
_BAD_DATA = 1
_WRONG_OPTION = 2
_INTERRUPTED = 130

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def _size(text: str) -> int:
    size = re.fullmatch(r"(?P<number>\d+(?:\.\d+)?)\s*(?P<unit>[kmgt]?)i?b?", text.lower())
    if not size:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size. Write 500MB, 2G or a number of bytes.")
    return int(float(size["number"]) * _UNITS[size["unit"]])


def _frames(text: str) -> float | dict[str, float]:
    """A number, or name=number pairs separated by commas."""
    try:
        if "=" not in text:
            return float(text)
        pairs = [pair.split("=") for pair in text.split(",")]
        return {name: float(number) for name, number in pairs}
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither a number nor pairs such as audio=3200000,tokens=4000."
        ) from None


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


def _pair(text: str) -> tuple[str, str]:
    name, sign, value = text.partition("=")
    if not sign or not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE.")
    return name, value


def _named_rate(text: str) -> tuple[str, float]:
    name, rate = _pair(text)
    return name, float(rate)


def _options(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError('give a JSON object, such as {"anon": true}.') from None


def _parallel(parser: argparse.ArgumentParser, *, ray: bool = True) -> None:
    parser.add_argument("-j", "--jobs", type=int, metavar="N", help="processes to use (default: one per core)")
    if ray:
        parser.add_argument(
            "--ray",
            nargs="?",
            const="auto",
            metavar="ADDRESS",
            help="run on a Ray cluster whose nodes see the same paths",
        )


def _dots(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dots",
        default="auto",
        choices=("auto", "field", "key"),
        help="where the inner dots of tar member names belong",
    )


def _intake(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--root", metavar="DIR", help="where the corpus's relative paths start")
    parser.add_argument(
        "--from",
        dest="source_format",
        metavar="FORMAT",
        help="fairseq, folder, kaldi, lhotse, parallel, returnn, shards or table (default: detected)",
    )
    parser.add_argument("--split", metavar="NAME", help="read only the folders or files that are named for it")
    parser.add_argument("--columns", type=_names, metavar="A,B,C", help="the names of a table's columns, in order")
    parser.add_argument(
        "--field",
        dest="renames",
        type=_pair,
        action="append",
        default=[],
        metavar="NAME=COLUMN",
        help="give a column this name, and with it its role. With no COLUMN, none has that role",
    )
    _dots(parser)


def _keeping(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", type=_names, default=(), metavar="A,B", help="keep only these fields")
    parser.add_argument(
        "--field-rate",
        type=_named_rate,
        action="append",
        default=[],
        metavar="NAME=HZ",
        help="the frames a second of an array field",
    )
    parser.add_argument(
        "--dtype",
        action="append",
        default=[],
        metavar="[NAME=]TYPE",
        help="store a field in this type; with no NAME, all arrays of floats or all of whole numbers",
    )


def _reading(parser: argparse.ArgumentParser, *, fields: bool = True) -> None:
    parser.add_argument("shards", nargs="+", metavar="SOURCE", help="shards, a manifest, a folder, a glob or a URL")
    _intake(parser)
    if fields:
        parser.add_argument("--fields", metavar="A,B", help="read only these fields, the lead first")
        parser.add_argument("--rate", type=int, metavar="HZ", help="resample audio")
        parser.add_argument("--mono", action="store_true", help="average the channels")
        parser.add_argument(
            "--fbank", type=int, nargs="?", const=80, metavar="BINS", help="compute log-mel features from the audio"
        )


def _batching(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-frames", type=_frames, metavar="N", help="cap on rows x longest row; or FIELD=N,...")
    parser.add_argument("--max-duration", type=float, metavar="SECONDS", help="the same cap in seconds of the lead")
    parser.add_argument("--max-cuts", type=int, metavar="N", help="cap on rows")
    parser.add_argument("--chunking", metavar="SIZE[:STEP]", help="cut examples into chunks")
    parser.add_argument(
        "--ordering", default="bucketed", help="bucketed, random, stored, sorted, sorted_reverse or laplace"
    )
    parser.add_argument(
        "--oversize", default="error", choices=("error", "skip", "alone"), help="for an example that alone breaks a cap"
    )
    parser.add_argument("--buffer", type=_size, metavar="SIZE", help="size of the rolling buffer")
    parser.add_argument(
        "--weights", type=float, nargs="+", metavar="W", help="mix the SOURCE arguments by these weights"
    )
    parser.add_argument("--seed", type=int, default=0)


def _convert(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources", nargs="+", metavar="SOURCE", help="a corpus: a folder, table, manifest, archive or shards"
    )
    parser.add_argument("out", metavar="OUT", help="the folder or URL for the shards")
    parser.add_argument("--format", default="tar", choices=("tar", "parquet"))
    _intake(parser)
    _keeping(parser)
    parser.add_argument("--shard-size", type=_size, default="200MB", metavar="SIZE", help="default: 200MB")
    parser.add_argument("--seed", type=int, default=0, help="of the shuffle")
    parser.add_argument("--no-shuffle", action="store_true", help="keep the corpus's order")
    parser.add_argument(
        "--codec", choices=("flac", "wav", "opus", "mp3", "ogg"), help="encode the audio anew (default: copy its bytes)"
    )
    parser.add_argument("--rate", type=int, metavar="HZ", help="resample")
    parser.add_argument("--mono", action="store_true", help="average the channels")
    parser.add_argument(
        "--fbank", type=int, nargs="?", const=80, metavar="BINS", help="store log-mel features in place of the audio"
    )
    parser.add_argument("--keep-audio", action="store_true", help="with --fbank, store the audio too")
    parser.add_argument("--max-seconds", type=float, metavar="S", help="split longer recordings")
    parser.add_argument(
        "--skip-bad", action="store_true", help="leave out bad examples, and list them in OUT/_skipped.txt"
    )
    parser.add_argument("--allow-commands", action="store_true", help="run the shell commands that the corpus lists")
    _parallel(parser)


def _index(parser: argparse.ArgumentParser) -> None:
    _reading(parser, fields=False)
    parser.add_argument("--force", action="store_true", help="replace indexes that exist")
    _parallel(parser)


def _inspect(parser: argparse.ArgumentParser) -> None:
    _reading(parser)
    _keeping(parser)
    parser.add_argument("--key", help="show this one example")


def _check(parser: argparse.ArgumentParser) -> None:
    _reading(parser, fields=False)
    _parallel(parser, ray=False)


def _plan(parser: argparse.ArgumentParser) -> None:
    _reading(parser)
    _batching(parser)
    parser.add_argument("--world-size", type=int, default=1, metavar="N")
    parser.add_argument("--workers", type=int, default=4, metavar="N", help="per rank, for the memory estimate")
    parser.add_argument("--tail", default="split", choices=("split", "drop", "uneven", "examples"))
    parser.add_argument("--epoch", type=int, default=0)
    parser.add_argument("--plot", metavar="FILE", help="draw the lengths and some batches (needs the plot extra)")


def _bench(parser: argparse.ArgumentParser) -> None:
    _reading(parser)
    _batching(parser)
    parser.add_argument("--workers", type=int, default=2, metavar="N")
    parser.add_argument("--seconds", type=float, default=5, help="at most this long for each measurement")


def _stats(parser: argparse.ArgumentParser) -> None:
    _reading(parser)
    parser.add_argument("--out", metavar="FILE", help="write them to this JSON file")
    parser.add_argument("--workers", type=int, default=0, metavar="N")


def _demo(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workers", type=int, default=2, metavar="N")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="streambatch", description="Make, look into and time shards for streambatch.", epilog=_EXIT
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        sentence = f"{purpose[0].upper()}{purpose[1:]}."
        own = commands.add_parser(name, help=purpose, description=sentence, epilog=_EXIT)
        own.add_argument("--json", action="store_true", help="print the result as JSON")
        if name != "demo":
            own.add_argument("--storage-options", type=_options, default={}, metavar="JSON", help="for URLs")
        return own

    _convert(command("convert", "turn a corpus into indexed shards"))
    _index(command("index", "write an index beside each shard, or index a manifest in the cache"))
    _inspect(command("inspect", "show how a corpus is read, some of its examples, and the code that loads it"))
    _check(command("check", "decode everything, and list each bad example"))
    _plan(command("plan", "show the batches of an epoch without reading them"))
    _bench(command("bench", "time shards, and say whether reading, decoding or collating is the limit"))
    _stats(command("stats", "compute the mean and deviation of features, for sb.Normalize"))
    _demo(command("demo", "make a small corpus, convert it and stream it"))
    return parser


def _print(text: str) -> None:
    """In UTF-8, whatever the locale is."""
    if hasattr(sys.stdout, "buffer"):
        sys.stdout.buffer.write(f"{text}\n".encode(errors="replace"))
    else:
        print(text)
    sys.stdout.flush()


def _run(arguments: argparse.Namespace) -> int:
    command = importlib.import_module(f"streambatch.cli.{arguments.command}")
    result = command.run(arguments)
    if arguments.json:
        _print(json.dumps(result, indent=1))
    else:
        text = "\n".join(command.show(result))
        _print(_CONTROL_CHARACTERS.sub("?", text))  # A key or text from the data must not steer the terminal.
    return _BAD_DATA if result.get("problems") else _DONE


def _own_words(error: Exception) -> str:
    """Without the traceback that a DataLoader puts before the message of a worker's error. It keeps only that text."""
    kind = type(error)
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    return str(error).rpartition(f"\n{name}: ")[2].strip()


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        return _run(arguments)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again at exit.
        return _DONE
    except (Error, OSError) as error:
        message = _own_words(error)
        print(f"streambatch {arguments.command}: {message}", file=sys.stderr)
        if arguments.json:
            print(json.dumps({"error": message}))
        return _WRONG_OPTION if isinstance(error, OptionError) else _BAD_DATA
    except KeyboardInterrupt:
        return _INTERRUPTED
