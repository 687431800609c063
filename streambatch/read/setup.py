"""What reading is told: its options, and what the windows of a pass have in common."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from streambatch.augment.transform import Transform
from streambatch.corpus.corpus import Corpus
from streambatch.formats.refs import Form
from streambatch.plan.jobs import Job
from streambatch.plan.recipe import Recipe
from streambatch.read.forms import Forms


@dataclass(frozen=True)
class Reading:
    """The options of reading, on which no plan depends."""

    skip: bool = False
    max_error_rate: float = 0.1
    provenance: bool = False
    threads: int = 1
    keeps_steps: bool = True  # Whether a batch that loses every row must be replaced.
    looks_ahead: bool = True  # Whether the next window may be asked for early.


def _no_neighbours(_: Job) -> Iterator[Job]:
    return iter(())


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What the windows of one pass have in common."""

    corpus: Corpus
    recipe: Recipe
    transforms: Sequence[Transform]
    own_transforms: Sequence[Sequence[Transform]]  # Of each source.
    outputs: Mapping[str, Form]  # For a window in which no example has the field.
    forms: Forms
    clocks: Mapping[str, int]  # For each field of segments, the axis whose time it keeps.
    seed: int  # For the transforms.
    provenance: bool
    is_trial: bool = False  # Whether its batches only try the derived fields, and are not served.
    neighbours: Callable[[Job], Iterator[Job]] = _no_neighbours  # Where to find a row for a job that loses its own.
