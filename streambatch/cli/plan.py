"""streambatch plan"""

import argparse
from collections.abc import Iterator
from typing import Any

from streambatch.cli.common import dataset_of, hours_text, size_text, table
from streambatch.cli.plot import draw_plan
from streambatch.loading.report import Plan

_SLOTS = 5  # Batches alive for each worker: two prefetched, one being filled, and two with the trainer.


def _advice(plan: Plan, result: dict[str, Any], arguments: argparse.Namespace) -> Iterator[str]:
    lead, rows = next(iter(result["padding"]), None), result["rows"]
    if plan.padding > 0.15:
        if arguments.ordering != "bucketed":
            yield f"{plan.padding:.0%} of {lead} is padding. --ordering bucketed puts like lengths together."
        elif plan.steps * arguments.world_size < 32:
            yield f"{plan.padding:.0%} of {lead} is padding, as there are too few batches to sort. Lower the limit."
        else:
            yield f"{plan.padding:.0%} of {lead} is padding. Raise --buffer, or use chunking or packing."
    if result["fill"] is not None and result["fill"] < 0.7 and plan.padding <= 0.15:
        cause = (
            "--max-cuts binds first: raise it"
            if rows["max"] == arguments.max_cuts
            else "few rows fit, or there are few batches: change the limit"
        )
        yield f"Batches use {result['fill']:.0%} of the budget, because {cause}."
    if result["fill"] is None and lead:
        yield "With --max-cuts alone, memory follows the longest example. Add --max-duration or --max-frames."
    if result["repeated"]:
        yield (
            f"{result['repeated']} row(s) are repeated to give every rank a step. Use fewer ranks, "
            "or --tail uneven to evaluate."
        )
    if result["dropped"].get("oversize"):
        yield f"{result['dropped']['oversize']} row(s) are too long for any batch. --chunking would keep them."
    for name, own in result["mix"].items():
        if own["passes"] > 10:
            yield (
                f"{name} is repeated {own['passes']:.0f} times in each epoch, which invites overfitting. "
                "Lower its weight."
            )


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    dataset = dataset_of(arguments, on_error="skip", max_error_rate=1)
    plan = dataset.plan(arguments.epoch, num_workers=arguments.workers)
    result, epochs = plan.summary(), dataset.indexed("")
    # Local tar is read in place. Remote, Parquet and decoded chunks wait in the buffer.
    parquet = any(base.meta["format"] == "parquet" for source in epochs.corpus.sources for base in source.bases())
    buffer = result["window_bytes"] * (2 if epochs.remote else int(parquet or bool(arguments.chunking)))
    result["memory_bytes"] = max(arguments.workers, 1) * (buffer + _SLOTS * result["batch_bytes"])
    result |= {"workers": arguments.workers, "advice": list(_advice(plan, result, arguments))}
    if arguments.plot:
        draw_plan(plan, arguments.plot)
    return {**result, "plot": arguments.plot}


def show(result: dict[str, Any]) -> Iterator[str]:
    rows = result["rows"]
    yield f"Epoch {result['epoch']}, as rank 0 of {result['world_size']} sees it"
    yield from table(
        [
            (
                "steps per rank",
                f"{result['steps']:,}" + (f", holding {hours_text(result['hours'])}" if result["hours"] else ""),
            ),
            ("rows per batch", f"{rows['min']:,} to {rows['max']:,}, mean {rows['mean']:,.1f}"),
            ("padding", ", ".join(f"{name} {part:.1%}" for name, part in result["padding"].items()) or "none"),
            ("budget filled", "no frame budget" if result["fill"] is None else f"{result['fill']:.1%}"),
            ("dropped", ", ".join(f"{count:,} {reason}" for reason, count in result["dropped"].items()) or "nothing"),
            ("repeated", result["repeated"] or "nothing"),
            (
                "memory",
                f"about {size_text(result['memory_bytes'])} per rank with {result['workers']} workers; largest "
                "batch "
                f"{size_text(result['batch_bytes'])}",
            ),
        ]
    )
    yield "\nWorst cases"
    yield from table(
        [
            (what, "  ".join(f"{name} {shape}" for name, shape in shapes.items()))
            for what, shapes in result["worst"].items()
        ]
    )
    if len(result["mix"]) > 1:
        yield "\nMix"
        yield from table(
            [(name, f"{own['share']:.1%}", f"{own['passes']:.2f} passes") for name, own in result["mix"].items()]
        )
    if result["advice"]:
        yield "\nAdvice"
        yield from (f"  {line}" for line in result["advice"])
    if result["plot"]:
        yield f"\nDrew {result['plot']}"
