"""Reads Thrift's compact protocol, as far as Parquet's page headers need it."""

from typing import Any

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_FIXED_BYTES = {_BYTE: 1, _DOUBLE: 8}
_LONG_LIST = 15  # In place of a length, which then follows.
_MOST_DEPTH = 8


class Thrift:
    """Gives flags, integers and structs. Other values are passed over. Data that ends too soon raises IndexError."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.at = 0

    def _byte(self) -> int:
        self.at += 1
        return self._data[self.at - 1]

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            byte = self._byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a number in a page header does not end")

    def _integer(self) -> int:
        zigzag = self._varint()
        return (zigzag >> 1) ^ -(zigzag & 1)

    def _skip_items(self, count: int, kinds: tuple[int, ...], depth: int) -> None:
        if self.at + count > len(self._data):  # Each takes a byte at least.
            raise IndexError
        for _ in range(count):
            for kind in kinds:
                self._value(_BYTE if kind in (_TRUE, _FALSE) else kind, depth + 1)

    def _value(self, kind: int, depth: int) -> Any:
        if kind in (_I16, _I32, _I64):
            return self._integer()
        if kind in (_TRUE, _FALSE):
            return kind == _TRUE
        if depth > _MOST_DEPTH:
            raise ValueError("a page header is nested too deeply")
        if kind == _STRUCT:
            return self.struct(depth + 1)
        if kind in (_BINARY, *_FIXED_BYTES):
            size = _FIXED_BYTES.get(kind) or self._varint()
            self.at += size
        elif kind in (_LIST, _SET):
            count, item = divmod(self._byte(), 16)
            self._skip_items(self._varint() if count == _LONG_LIST else count, (item,), depth)
        elif kind == _MAP:
            if count := self._varint():
                self._skip_items(count, divmod(self._byte(), 16), depth)
        else:
            raise ValueError("a page header has a field of an unknown type")
        return None

    def struct(self, depth: int = 0) -> dict[int, Any]:
        fields = {}
        number = 0
        while mark := self._byte():
            step, kind = divmod(mark, 16)
            number = number + step if step else self._integer()
            fields[number] = self._value(kind, depth)
        return fields
