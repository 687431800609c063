"""The checksum of one stored value: XXH3 of its bytes."""

from typing import Any

import xxhash

from streambatch.errors import ExampleError

NO_CHECKSUM = 0


def checksum_of(*pieces: Any) -> int:
    if len(pieces) == 1:
        return xxhash.xxh3_64_intdigest(pieces[0])
    hasher = xxhash.xxh3_64()
    for piece in pieces:
        hasher.update(piece)
    return hasher.intdigest()


def damaged() -> ExampleError:
    return ExampleError(
        "its bytes do not match their checksum, so the shard was damaged or edited after it was written. "
        "Copy or write the shard again, or set on_error='skip'."
    )


def is_intact(checksum: int, *pieces: Any) -> bool:
    return checksum == NO_CHECKSUM or checksum_of(*pieces) == checksum


def verify(checksum: int, *pieces: Any) -> None:
    if not is_intact(checksum, *pieces):
        raise damaged()
