import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streambatch as sb
from streambatch.formats.parquet.file import ParquetFile
from streambatch.formats.parquet.footer import checked_metadata
from streambatch.storage.files import LocalFile

TABLE = pa.table({"key": ["a", "b"], "x": [[1.0, 2.0], None], "id": pa.array([b"ab", b"cd"], pa.binary(2))})


def look_into(path):
    """Asks pyarrow for each chunk, its codec and its statistics."""
    parquet = ParquetFile(LocalFile.at(str(path)))
    with parquet.reading():
        for group in parquet.groups:
            for name in parquet.schema.names:
                parquet.may_have_nulls(group, name)
        metadata = checked_metadata(parquet.file)
        return [metadata.row_group(0).column(at).compression for at in range(metadata.num_columns)]


def print_refusals(path):
    """Changes each byte of the footer in turn."""
    sound = path.read_bytes()
    footer = int.from_bytes(sound[-8:-4], "little")
    for at in range(len(sound) - 8 - footer, len(sound)):
        for byte in (0, sound[at] ^ 2, sound[at] ^ 16):
            path.write_bytes(sound[:at] + bytes([byte]) + sound[at + 1 :])
            try:
                look_into(path)
            except sb.ShardError as error:
                print(ascii(str(error)))


def test_a_damaged_footer_never_aborts_the_process(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(TABLE, path, store_schema=False)
    done = subprocess.run(
        [sys.executable, "-m", __name__, path],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    for fault in ("another type than in the schema", "an unknown codec", "too short for its type"):
        assert fault in done.stdout


@pytest.mark.parametrize("groups", [1, 400])
def test_a_sound_footer_of_any_length_is_pyarrows(tmp_path, groups):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.concat_tables([TABLE] * groups), path, row_group_size=len(TABLE))
    assert checked_metadata(LocalFile.at(str(path))).equals(pq.read_metadata(path))


if __name__ == "__main__":
    print_refusals(Path(sys.argv[1]))
