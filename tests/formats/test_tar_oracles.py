"""Our tar reader against tarfile and webdataset, and our tars in those readers."""

import io
import tarfile

import webdataset
from hypothesis import given
from hypothesis import strategies as st

import streambatch as sb
from streambatch.formats.tar.headers import members, with_links_followed
from streambatch.storage.files import Blob

FORMATS = st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
WORDS = st.text("ab1-_ é日", min_size=1, max_size=30).filter(lambda word: not word.startswith("__"))
PATHS = st.lists(WORDS, min_size=1, max_size=3).map("/".join)
DATA = st.sampled_from([0, 1, 511, 512, 513, 1500]).flatmap(
    lambda size: st.sampled_from([b"\0", b"x", b"\xff"]).map(lambda byte: byte * size)
)
KINDS = st.sampled_from(
    [tarfile.REGTYPE] * 4
    + [tarfile.AREGTYPE, tarfile.CONTTYPE, tarfile.DIRTYPE, tarfile.FIFOTYPE, tarfile.LNKTYPE, tarfile.SYMTYPE]
)


def archive(entries, format, prefix=""):
    """`entries` are name, kind and data. A link leads to the latest file."""
    out = io.BytesIO()
    latest = None
    with tarfile.open(fileobj=out, mode="w", format=format, pax_headers={"comment": "a size= b"}) as tar:
        for name, kind, data in entries:
            member = tarfile.TarInfo(prefix + name)
            member.type = kind
            member.mtime = 1.5
            if member.islnk() or member.issym():
                member.linkname = prefix + latest if member.islnk() else "../" * name.count("/") + latest
            member.size = len(data) if member.isreg() else 0
            try:
                tar.addfile(member, io.BytesIO(data))
            except ValueError:  # The name is too long for the format.
                continue
            latest = name if member.isreg() else latest
    return out.getvalue()


ENTRIES = st.lists(st.tuples(PATHS, KINDS, DATA), max_size=8, unique_by=lambda entry: entry[0]).map(
    lambda entries: [("first", tarfile.REGTYPE, b"1"), *entries]
)


@given(st.lists(st.tuples(ENTRIES, FORMATS, st.sampled_from(["", "./"])), min_size=1, max_size=3), st.booleans())
def test_members_are_those_that_tarfile_finds(archives, doubled):
    parts = [archive(*own) for own in archives]
    if doubled:  # The same names again, with other data.
        entries, format, prefix = archives[0]
        parts.append(archive([(name, kind, b"other") for name, kind, _ in entries], format, prefix))
    wanted = []
    for part in parts:
        with tarfile.open(
            fileobj=io.BytesIO(part),
        ) as tar:
            held = [member for member in tar if member.isreg() or member.islnk() or member.issym()]
            wanted += [(member.name.removeprefix("./"), tar.extractfile(member).read()) for member in held]
    blob = Blob.of(b"".join(parts))
    found = with_links_followed(list(members(blob.read, "joined.tar")))
    assert [(member.name, blob.read(member.offset, member.size)) for member in found] == wanted


def by_webdataset(path):
    samples = webdataset.WebDataset(str(path), shardshuffle=False)
    return [
        (own["__key__"], {name: data for name, data in own.items() if not name.startswith("__")}) for own in samples
    ]


def by_streambatch(source, names, **options):
    dataset = sb.BatchDataset(
        source, {name: sb.Bytes(name) for name in names}, max_cuts=99, ordering="stored", **options
    )
    rows = [
        (key, {name: batch[name][at] for name in names}) for batch in dataset for at, key in enumerate(batch["keys"])
    ]
    return [(key, {name: data for name, data in values.items() if data is not None}) for key, values in rows]


LABELLED = ["tgt.wav", "tgt.txt", "fbank80.npy", "src.en.txt", "0.wav", "a-b.PNG"]


@given(
    st.lists(PATHS, min_size=1, max_size=6, unique=True),
    st.lists(st.sampled_from(LABELLED), unique=True, max_size=4),
    FORMATS,
    st.sampled_from(["auto", "field"]),
    st.booleans(),
)
def test_examples_are_those_that_webdataset_finds(tmp_path_factory, keys, labelled, format, dots, stream):
    fields = ["wav", "TXT", *labelled]
    if dots == "auto":  # Only a rule that is forced knows that both words are one label.
        fields = [field for field in fields if field != "src.en.txt"]
    entries = [(f"{key}.{field}", tarfile.REGTYPE, f"{key} {field}".encode()) for key in keys for field in fields]
    path = tmp_path_factory.mktemp("tar") / "0.tar"
    longest = max(len(name.encode()) for name, _, _ in entries)
    path.write_bytes(archive(entries, format if longest < 100 else tarfile.PAX_FORMAT))
    names = [field.lower() for field in fields]
    assert by_streambatch(sb.Source(path, dots=dots), names, stream=stream) == by_webdataset(path)


@given(
    st.lists(
        st.tuples(PATHS.filter(lambda key: key[0] != "_"), DATA), min_size=1, max_size=5, unique_by=lambda pair: pair[0]
    )
)
def test_other_readers_take_our_tars_with_their_checksums(tmp_path_factory, examples):
    (path,) = sb.write(({"key": key, "blob": b"-" + data} for key, data in examples), tmp_path_factory.mktemp("own"))
    wanted = [(key, {"blob.bin": b"-" + data}) for key, data in examples]
    assert by_webdataset(path) == by_streambatch(path, ["blob.bin"]) == wanted
