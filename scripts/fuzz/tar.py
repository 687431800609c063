"""Tar headers and member names, through the index and as a stream."""

import contextlib
import io
import tarfile

import numpy as np

from streambatch.errors import Error
from streambatch.formats.member_names import NameRule
from streambatch.formats.tar.headers import BLOCK
from streambatch.formats.tar.shard import TarShard, piped_records
from streambatch.formats.tar.writer import write_tar
from streambatch.formats.writing import Notes
from streambatch.storage.files import File
from streambatch.storage.settings import Storage


class InMemory(File):
    def __init__(self, data):
        super().__init__("fuzzed.tar", len(data), "1")
        self.data = data

    def read_into(self, offset, out):
        if offset + len(out) > self.size:
            raise self.changed()
        out[:] = self.data[offset : offset + len(out)]


def packed(format):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=format) as tar:
        for name in ("a.txt", "a.tgt.txt", "a.json", f"{'d' * 90}/{'é' * 20}.cls", "notice.txt", "b.txt.gz"):
            member = tarfile.TarInfo(name)
            member.size = 2
            tar.addfile(member, io.BytesIO(b"{}"))
        for name, kind in (("c.txt", tarfile.LNKTYPE), ("d.txt", tarfile.SYMTYPE), ("e", tarfile.DIRTYPE)):
            member = tarfile.TarInfo(name)
            member.type = kind
            member.linkname = "a.txt"
            tar.addfile(member)
        size = out.tell() + 2 * BLOCK  # Without the padding to a whole record.
    return out.getvalue()[:size]


def seeds():
    write_tar(own := io.BytesIO(), [("k.1", {"x": np.ones(2), "text": "a", "n": 1})], Notes({"x": 100}))
    others = [packed(format) for format in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)]
    return [own.getvalue(), own.getvalue() * 2, *others]


def with_sound_sums(data):
    """Otherwise nearly every mutation would end at a header's checksum."""
    data = bytearray(data)
    for at in range(0, len(data) - BLOCK + 1, BLOCK):
        if data[at + 257 : at + 262] == b"ustar":
            data[at + 148 : at + 156] = b" " * 8
            data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + BLOCK])
    return bytes(data)


def parse(data):
    data = with_sound_sums(data)
    with contextlib.suppress(Error):
        records = list(piped_records(io.BufferedReader(io.BytesIO(data)), "fuzzed.tar", Storage(), None))
        if records:
            records[0].origin.shard(records)
    file = InMemory(data)
    file.version = str(hash(data))  # Names its inflated copy.
    rule = NameRule.judged(TarShard.member_names(file, Storage(), first_only=False))
    TarShard.scan(file, Storage(), rule).verify_structure()
