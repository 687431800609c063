"""How a model's output frames lie on its input frames, as far as the options and the widths of batches tell."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

from streambatch.errors import OptionError, one_of, whole
from streambatch.plan.rows import frame_count

Rounding = Literal["down", "up"]
Context = Literal["kept", "removed"]

_SHOWN = 4


class Subsampling(NamedTuple):
    """One way to read a model's outputs."""

    ratio: int
    bias: int
    context: Context | None  # None if the chunks have none.

    def frames(self, inputs: int) -> int:
        return max(int(frame_count(inputs, self.ratio, self.bias)), 0)

    def __str__(self) -> str:
        rounding = {self.ratio - 1: "up", 0: "down"}.get(self.bias, self.bias)
        context = f", context={self.context!r}" if self.context else ""
        return f"(ratio={self.ratio}, rounding={rounding!r}{context})"


class Widths(NamedTuple):
    """Of one batch, in frames."""

    inputs: int
    context: int  # On both sides together.
    outputs: int

    def inputs_under(self, context: Context | None) -> int:
        """Those that have outputs."""
        return self.inputs - self.context if context == "removed" else self.inputs

    def fit(self, way: Subsampling) -> bool:
        return way.frames(self.inputs_under(way.context)) == self.outputs


class Evidence:
    """Keeps every subsampling that fits all batches so far. It never prefers one."""

    def __init__(self, ratio: int | None, rounding: Rounding | int | None, context: Context | None) -> None:
        if isinstance(rounding, str):
            one_of("rounding", rounding, get_args(Rounding))
        elif rounding is not None:
            rounding = whole("rounding", rounding, -(2**31))
            if ratio is None:
                raise OptionError(f"rounding={rounding} needs a ratio. Give ratio= too.")
        if context is not None:
            one_of("context", context, get_args(Context))
        self._ratio = None if ratio is None else whole("ratio", ratio)
        self._rounding = rounding
        self._context = context
        self._seen: set[Widths] = set()
        self.possible: list[Subsampling] = []  # Empty for as long as there is no bound on the ratio.

    def _ratios(self, inputs: int, outputs: int) -> range:
        if self._ratio:
            return range(self._ratio, self._ratio + 1)
        return range(max(inputs // (outputs + 1), 1), inputs // (outputs - 1) + 1)

    def _biases(self, ratio: int) -> list[int]:
        if self._rounding is None:
            return sorted({0, ratio - 1})
        if isinstance(self._rounding, int):
            return [self._rounding]
        return [ratio - 1 if self._rounding == "up" else 0]

    def _candidates(self, widths: Widths) -> Iterator[Subsampling]:
        contexts = [self._context] if self._context else get_args(Context)
        for context in contexts if widths.context else [None]:
            for ratio in self._ratios(widths.inputs_under(context), widths.outputs):
                for bias in self._biases(ratio):
                    yield Subsampling(ratio, bias, context)

    def narrow(self, widths: Widths) -> bool:
        """Takes in one batch, and says whether that has changed what is possible."""
        self._seen.add(widths)
        before = self.possible
        if before:
            self.possible = list(filter(widths.fit, before))
        elif self._ratio or widths.outputs > 1:
            self.possible = [way for way in self._candidates(widths) if all(own.fit(way) for own in self._seen)]
        else:  # Any large ratio gives one frame or none.
            return False
        if not self.possible:
            raise self._misfit(widths, before)
        return self.possible != before

    def _misfit(self, widths: Widths, before: list[Subsampling]) -> OptionError:
        expected = "no whole ratio that is rounded up or down"
        if self._ratio or self._rounding or self._context:
            expected = f"not ratio={self._ratio}, rounding={self._rounding!r}, context={self._context!r}"
        if before:
            expected = f"not what earlier batches had: {_listed(before)}"
        return OptionError(
            f"A batch of {widths.inputs} frames has outputs of {widths.outputs}, which is {expected}. Check "
            "time_axis=. If n frames give (n + b) // r outputs, pass ratio=r and rounding=b."
        )

    def doubt(self, key: str) -> OptionError:
        fitting = _listed(self.possible) if self.possible else "any large ratio"
        return OptionError(
            f"The widths of the outputs do not settle how to stitch {key!r}: they fit {fitting}. "
            "Pass your model's ratio=, rounding= or context= to sb.stitch."
        )


def _listed(ways: list[Subsampling]) -> str:
    if len(ways) > _SHOWN:
        return f"{len(ways)} readings, from {min(ways)} to {max(ways)}"
    return " or ".join(map(str, ways))
