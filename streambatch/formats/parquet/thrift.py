"""Reads Thrift's compact protocol, as far as Parquet's page headers and footers need it."""

from typing import Any

Struct = dict[int, Any]  # Its fields by their numbers.

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_INTEGERS = (_I16, _I32, _I64)
_FLAGS = (_TRUE, _FALSE)
_FIXED_BYTES = {_BYTE: 1, _DOUBLE: 8}
_LONG_LIST = 15  # In place of a length, which then follows.
_MOST_DEPTH = 16


class Thrift:
    """Gives flags, integers and structs, and other single values as bytes. Data that ends early raises IndexError.

    Lists are given empty unless it `keeps_lists`, since they can take far more memory than their bytes.
    """

    def __init__(self, data: bytes, *, keeps_lists: bool = False) -> None:
        self._data = data
        self._keeps_lists = keeps_lists
        self.at = 0

    def _byte(self) -> int:
        self.at += 1
        return self._data[self.at - 1]

    def _bytes(self, size: int) -> bytes:
        self.at += size
        return self._data[self.at - size : self.at]

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            byte = self._byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a number in its metadata does not end")

    def _integer(self) -> int:
        zigzag = self._varint()
        return (zigzag >> 1) ^ -(zigzag & 1)

    def _items(self, count: int, kinds: tuple[int, ...], depth: int) -> list[Any]:
        if self.at + count > len(self._data):  # Each takes a byte at least.
            raise IndexError
        items = []
        for _ in range(count):
            for kind in kinds:
                item = self._value(_BYTE if kind in _FLAGS else kind, depth + 1)
                if self._keeps_lists:
                    items.append(item)
        return items

    def _list(self, depth: int) -> list[Any]:
        count, kind = divmod(self._byte(), 16)
        if count == _LONG_LIST:
            count = self._varint()
        return self._items(count, (kind,), depth)

    def _map(self, depth: int) -> list[Any]:
        """Keys and values by turns."""
        count = self._varint()
        if not count:
            return []
        return self._items(count, divmod(self._byte(), 16), depth)

    def _value(self, kind: int, depth: int) -> Any:
        if kind in _INTEGERS:
            return self._integer()
        if kind in _FLAGS:
            return kind == _TRUE
        if kind == _BINARY:
            return self._bytes(self._varint())
        if kind in _FIXED_BYTES:
            return self._bytes(_FIXED_BYTES[kind])
        if depth > _MOST_DEPTH:
            raise ValueError("its metadata is nested too deeply")
        if kind == _STRUCT:
            return self.struct(depth + 1)
        if kind in (_LIST, _SET):
            return self._list(depth)
        if kind == _MAP:
            return self._map(depth)
        raise ValueError("its metadata has a field of an unknown type")

    def struct(self, depth: int = 0) -> Struct:
        fields = {}
        number = 0
        while mark := self._byte():
            step, kind = divmod(mark, 16)
            number = number + step if step else self._integer()
            fields[number] = self._value(kind, depth)
        return fields
