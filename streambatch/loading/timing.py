"""Refuses, at construction, fields that could not be kept in step with each other."""

from collections.abc import Mapping, Sequence

from streambatch.corpus.corpus import Corpus
from streambatch.errors import OptionError
from streambatch.fields.base import Field
from streambatch.fields.clips import Clips
from streambatch.fields.derived import Derived
from streambatch.fields.inputs import lens_owner, origins
from streambatch.formats.refs import Form
from streambatch.plan.recipe import Recipe
from streambatch.plan.rows import NORMAL_SPEED, Axis


def clocks_of(corpus: Corpus, axes: Sequence[Axis], forms: Mapping[str, Form], *, is_packed: bool) -> dict[str, int]:
    """For each field of segments, the axis whose time it keeps: the first stored one of its example."""
    clocks = {}
    for name, field in corpus.fields.items():
        if not field.timed or not axes:
            continue
        partner = None if field.partner is None else list(corpus.partners).index(field.partner)
        own = [
            at for at, axis in enumerate(axes) if axis.partner == partner and not axis.follows and forms[axis.name].rate
        ]
        if not own or not (field.hidden or forms[axes[0].name].rate):
            lead = f"the lead {axes[0].name!r}" if partner is None else "a sequence field of that partner"
            raise OptionError(f"Supervisions are in seconds, so {lead} needs a frame rate. Give it rate=.")
        if is_packed and partner is not None and not field.hidden:
            raise OptionError(f"The partner's {name!r} cannot be packed. Make it an input of an sb.Derived instead.")
        if own[0] and not axes[own[0]].rate:
            raise OptionError(f"Supervisions are in seconds, so {axes[own[0]].name!r} needs one rate. Give it rate=.")
        clocks[name] = own[0]
    return clocks


def _varying(recipe: Recipe, fields: Mapping[str, Field]) -> tuple[set[str], set[str]]:
    """The fields of which a row has a part or a changed length, and those that only its speed changes."""
    axes = recipe.axes
    timed = {name for name, field in fields.items() if field.timed}
    cut = recipe.cut_names
    sped = set()
    if recipe.speeds != (NORMAL_SPEED,):
        sped = {axis.name for axis in axes if axis.audio} | timed
    followers = {axis.name for axis in axes if axis.follows}
    if cut:
        cut |= timed | followers
    return cut | {axis.name for axis in axes if axis.growth and axis.audio}, sped


def _check_measured(name: str, recipe: Recipe, fields: Mapping[str, Field]) -> None:
    """It was measured on whole examples. Only the lengths that it takes were tried at every speed."""
    cut, sped = _varying(recipe, fields)
    for own in origins(name, fields):
        if (lens_owner(own, fields) or own) in cut or own in sped:
            raise OptionError(
                f"{name!r} takes {own!r}, which is cut or stretched anew for each row, so it cannot be measured ahead. "
                "Give it length= or like=."
            )
    grid = recipe.grid
    crop = recipe.crops.get(None)
    if name in cut and grid and (grid.left.any() or grid.right.any() or (crop and crop.fills)):
        raise OptionError(f"{name!r} cannot be filled up. Give it like=, or name the fields to cut in a dict.")


def _check_bounded(name: str, recipe: Recipe, fields: Mapping[str, Field]) -> None:
    """With a rate, it claims the row's time. It can know of a cut or a speed only through what it takes."""
    taken = {lens_owner(own, fields) or own for own in origins(name, fields)}
    cut, sped = _varying(recipe, fields)
    if (recipe.cut_names and taken.isdisjoint(cut)) or (sped and taken.isdisjoint(sped)):
        raise OptionError(
            f"{name!r} has a rate, but takes nothing that is cut and sped up with the row. Derive it from the audio "
            "or from supervisions, or store it as a field with rate=."
        )


def check_derived(recipe: Recipe, corpus: Corpus) -> None:
    rates = {axis.name: axis.rate for axis in recipe.axes}
    for source in corpus.sources:
        for name, field in source.fields.items():
            if not isinstance(field, Derived):
                continue
            if field.is_measured:
                _check_measured(name, recipe, source.fields)
            if isinstance(field, Clips) and not recipe.cut_names.isdisjoint(field.takes):
                raise OptionError(f"The clips of {name!r} cannot be cut. Name the other fields in a dict of sizes.")
            if field.bound and field.rate and not isinstance(field, Clips):
                _check_bounded(name, recipe, source.fields)
            if field.like and field.rate and not rates[field.like]:
                raise OptionError(f"{name!r} has a rate, so {field.like!r} needs one too. Give it rate=.")
