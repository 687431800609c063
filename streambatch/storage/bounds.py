"""Limits on untrusted input. Each lies far above real use, and input past it is refused before it costs anything."""

MEMBER_BYTES = 8 << 30  # One tar member, stored or decoded.
TEXT_BYTES = 64 << 20  # One text or JSON value.
INFLATED_BYTES = 1 << 30  # One gzipped member. Also what any archive may inflate to, whatever its ratio.
INFLATION_RATIO = 200  # Of an archive past that size.
FRAMES = 2**31 - 1  # One sequence: 37 hours at 16 kHz.
NAME_BYTES = 1 << 20  # One long-name or PAX record.
MEMBER_NAMES = 1000  # Different fields in one tar.
JSON_DEPTH = 100
SHARDS = 1_000_000  # From one brace pattern.
OFFSET = 1 << 47  # Any offset or count in an index.


def is_count(value: object) -> bool:
    """Whether something read from an index can be an offset or a count."""
    return type(value) is int and 0 <= value < OFFSET
