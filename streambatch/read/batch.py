"""The batch, and its way from a worker to the training process."""

import io
import pickle
from collections.abc import Callable, Mapping
from multiprocessing.reduction import ForkingPickler
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch

from streambatch.arrays import Octets
from streambatch.errors import Error, OptionError
from streambatch.read import slots

_INLINE_BYTES = 1 << 16  # Smaller tensors go through the pipe, which is cheaper than a shared file for each.


def _moved(value: Any, move: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, dict):
        return type(value)({name: _moved(inner, move) for name, inner in value.items()})
    if isinstance(value, list) and value and isinstance(value[0], torch.Tensor):
        return [_moved(inner, move) for inner in value]
    return move(value) if isinstance(value, torch.Tensor) else value


def _summary(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype)[6:]}{list(value.shape)}" + ("" if value.is_cpu else f" on {value.device}")
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name}: {_summary(inner)}" for name, inner in value.items()) + "}"
    if isinstance(value, list) and len(value) > 1:
        return f"[{value[0]!r:.40}, +{len(value) - 1} more]"
    return f"{value!r:.60}"


def _reordered(value: Any, order: torch.Tensor) -> Any:
    if isinstance(value, dict):
        return {name: _reordered(inner, order) for name, inner in value.items()}
    if isinstance(value, list) and len(value) == len(order):
        return [value[at] for at in order.tolist()]
    return value[order] if getattr(value, "shape", ())[:1] == order.shape else value


class Timing(NamedTuple):
    """What the tensor of a sequence field does not tell about itself."""

    rate: float | None = None  # Frames a second, if that is known and alike in all rows.
    is_waveform: bool = False
    is_time_last: bool = False  # As in (B, C, T).
    pad_side: str = "right"
    pad_value: float = 0
    has_starts: bool = True  # Whether the batch's `starts` count in its frames.


class Batch(dict[str, Any]):
    """A dict of tensors and lists. It stays yours for as long as you keep it."""

    timing: Mapping[str, Timing] = MappingProxyType({})  # Of each sequence field. For collaters, which see no dataset.

    def _with_timing(self, timing: Mapping[str, Timing]) -> "Batch":
        self.timing = dict(timing)
        return self

    def to(self, device: Any, *, non_blocking: bool = False) -> "Batch":
        """A copy with every tensor on `device`."""
        moved: Batch = _moved(self, lambda tensor: tensor.to(device, non_blocking=non_blocking))
        return moved._with_timing(self.timing)

    def longest_first(self, name: str) -> tuple["Batch", torch.Tensor]:
        """The batch sorted by a field's lengths, and the order. With sort_in_batch="descending" nothing is copied."""
        if "cu_seqlens" in self:
            raise OptionError("A packed batch cannot be sorted by length. Leave out packing for this batch shape.")
        order = torch.argsort(self[f"{name}_lens"], descending=True, stable=True)
        is_sorted = bool((order.diff() > 0).all())
        return (self if is_sorted else Batch(_reordered(self, order))._with_timing(self.timing)), order

    def __copy__(self) -> "Batch":
        return Batch(self.items())._with_timing(self.timing)

    def __repr__(self) -> str:
        return f"Batch({_summary(self)[1:-1]})"


class _Claim:
    """Pickles as a receipt for a slot, and unpickles as that slot's bytes."""

    def __init__(self, receipt: slots.Receipt) -> None:
        self.receipt = receipt

    def __reduce__(self) -> tuple[Any, ...]:
        return slots.receive, (self.receipt,)


def _view(
    memory: Octets, offset: int, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...] | None
) -> torch.Tensor:
    return torch.from_numpy(np.ndarray(shape, dtype, memory, offset, strides))


def _load(payload: bytes) -> Batch:
    items, timing = pickle.loads(payload)  # noqa: S301 (written by this job's own worker)
    return Batch(items)._with_timing(timing)


def _fail(message: str) -> None:
    raise Error(message)


def _reduce(batch: Batch) -> tuple[Any, ...]:
    """Sends tensors that lie in a slot by reference, and small ones by value."""
    stream = io.BytesIO()
    claims: dict[int, _Claim] = {}
    pickler: Any = ForkingPickler(stream)
    ordinary = pickler.dispatch_table[torch.Tensor]

    def reduce_tensor(tensor: torch.Tensor) -> Any:
        try:
            array = tensor.numpy()
        except (TypeError, RuntimeError):  # On a GPU, with a gradient, or of a type that NumPy lacks.
            return ordinary(tensor)
        slot = slots.find_slot(tensor.data_ptr()) if array.size else None
        if slot and (slot.fd in claims or not slot.sent):  # One flag can stand for one message only.
            if slot.fd not in claims:
                claims[slot.fd] = _Claim(slots.send(slot))
            offset = tensor.data_ptr() - slot.address
            return _view, (claims[slot.fd], offset, array.dtype.str, array.shape, array.strides)
        # torch would move a received tensor out of its slot, which would then be refilled under its NumPy views.
        if array.nbytes <= _INLINE_BYTES or slots.is_received(tensor.data_ptr()):
            return _view, (bytearray(array.tobytes()), 0, array.dtype.str, array.shape, None)
        return ordinary(tensor)

    pickler.dispatch_table[torch.Tensor] = reduce_tensor
    try:
        pickler.dump((list(batch.items()), dict(batch.timing)))
    except Exception as error:  # Raised here, in the queue's thread, it would only be printed, and the job would hang.
        return _fail, (f"A batch cannot leave its worker: {error!r}. Make transforms and fields return plain data.",)
    return _load, (stream.getvalue(),)


ForkingPickler.register(Batch, _reduce)
