"""streambatch plan"""

import argparse
from collections.abc import Iterator
from typing import Any

from streambatch.cli.common import dataset_of, hours_text, size_text, table
from streambatch.cli.plot import draw_plan
from streambatch.loading.dataset import indexed
from streambatch.loading.indexed import IndexedSupply
from streambatch.loading.report import Plan, plan_sizing

_SLOTS = 5  # Batches alive for each worker: two prefetched, one being filled, and two with the trainer.

# Where advice begins.
_MUCH_PADDING = 0.15
_FEW_BATCHES = 32
_POOR_FILL = 0.7
_POOR_VARIETY = 0.85
_MANY_PASSES = 10


_CONVERT = (
    "this corpus is read in whole row groups, archives or recordings, and few of those fit a buffer. "
    "`streambatch convert` writes shards whose examples are read one by one"
)


def _on_padding(plan: Plan, lead: str, arguments: argparse.Namespace) -> str:
    if arguments.ordering != "bucketed":
        remedy = "--ordering bucketed puts like lengths together"
    elif plan.steps * arguments.world_size < _FEW_BATCHES:
        remedy = "There are too few batches to sort, so lower the limit"
    elif plan_sizing(plan).is_cramped:
        remedy = f"Raise --buffer: {_CONVERT}"
    elif any(own["passes"] > _MANY_PASSES for own in plan.mix.values()):
        remedy = "The copies of a small corpus are kept in different batches, so lower its weight"
    else:
        remedy = "Use chunking or packing"
    return f"{plan.padding:.0%} of {lead} is padding. {remedy}."


def _on_fill(plan: Plan, result: dict[str, Any], arguments: argparse.Namespace) -> str:
    if result["rows"]["max"] == arguments.max_cuts and (arguments.max_frames or arguments.max_duration):
        cause = "--max-cuts binds first: raise it"
    elif plan_sizing(plan).is_cramped:
        cause = _CONVERT
    else:
        cause = "few rows fit, or there are few batches: change the limit"
    return f"Batches use {result['fill']:.0%} of the budget, because {cause}."


def _on_variety(plan: Plan, variety: float, arguments: argparse.Namespace) -> str:
    if arguments.ordering == "stored":
        cause = "rows come as they are stored. Leave out --ordering stored, unless the shards are shuffled"
    elif not plan_sizing(plan).is_ranged:
        cause = _CONVERT
    else:
        cause = "neighbours in the shards are of like length. --ordering random mixes them, but pads more"
    return f"A batch is {variety:.0%} as varied as under a global shuffle, because {cause}."


def _advice(plan: Plan, result: dict[str, Any], arguments: argparse.Namespace) -> Iterator[str]:
    lead = next(iter(result["padding"]), None)
    if lead and plan.padding > _MUCH_PADDING:
        yield _on_padding(plan, lead, arguments)
    elif result["fill"] < _POOR_FILL:
        yield _on_fill(plan, result, arguments)
    if result["variety"] < _POOR_VARIETY:
        yield _on_variety(plan, result["variety"], arguments)
    if lead and not (arguments.max_frames or arguments.max_duration or arguments.chunking):
        yield "With --max-cuts alone, memory follows the longest example. Add --max-duration or --max-frames."
    if result["repeated"]:
        yield (
            f"{result['repeated']} row(s) are repeated to give every rank a step. Use fewer ranks, "
            "or --tail uneven to evaluate."
        )
    if result["dropped"].get("oversize"):
        yield f"{result['dropped']['oversize']} row(s) are too long for any batch. --chunking would keep them."
    for name, own in result["mix"].items():
        if own["passes"] > _MANY_PASSES:
            yield (
                f"{name} is repeated {own['passes']:.0f} times in each epoch, which invites overfitting. "
                "Lower its weight."
            )


def _buffer_bytes(supply: IndexedSupply, window_bytes: int) -> int:
    """Local tar is read in place. Remote shards, Parquet and decoded chunks wait in the buffer."""
    if supply.remote:
        return 2 * window_bytes  # The next window is fetched early.
    catalogs = [catalog for source in supply.corpus.sources for catalog in source.catalogs]
    parquet = any(listing.is_table for catalog in catalogs for listing in catalog.shards.listings)
    return window_bytes if parquet or supply.recipe.chunking else 0


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    dataset = dataset_of(arguments, on_error="skip", max_error_rate=1)
    supply = indexed(dataset)
    plan = dataset.plan(arguments.epoch, num_workers=arguments.workers)
    result = plan.summary()
    worker_bytes = _buffer_bytes(supply, result["window_bytes"]) + _SLOTS * result["batch_bytes"]
    result["memory_bytes"] = max(arguments.workers, 1) * worker_bytes
    result["workers"] = arguments.workers
    result["advice"] = list(_advice(plan, result, arguments))
    result["plot"] = arguments.plot
    if arguments.plot:
        draw_plan(plan, supply.recipe.axes, arguments.plot)
    return result


def _overview(result: dict[str, Any]) -> list[tuple[str, object]]:
    rows = result["rows"]
    steps = f"{result['steps']:,}"
    if result["hours"]:
        steps += f", holding {hours_text(result['hours'])}"
    padding = ", ".join(f"{name} {part:.1%}" for name, part in result["padding"].items())
    dropped = ", ".join(f"{count:,} {reason}" for reason, count in result["dropped"].items())
    memory = f"about {size_text(result['memory_bytes'])} per rank with {result['workers']} workers"
    return [
        ("steps per rank", steps),
        ("rows per batch", f"{rows['min']:,} to {rows['max']:,}, mean {rows['mean']:,.1f}"),
        ("padding", padding or "none"),
        ("budget filled", f"{result['fill']:.1%}"),
        ("variety", f"{result['variety']:.1%} of a global shuffle's"),
        ("dropped", dropped or "nothing"),
        ("repeated", result["repeated"] or "nothing"),
        ("memory", f"{memory}; largest batch {size_text(result['batch_bytes'])}"),
    ]


def show(result: dict[str, Any]) -> Iterator[str]:
    yield f"Epoch {result['epoch']}, as rank 0 of {result['world_size']} sees it"
    yield from table(_overview(result))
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
