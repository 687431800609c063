"""Values that lie outside their shard: how an index notes them, and how they are found again."""

from dataclasses import replace

from streambatch.errors import ExampleError
from streambatch.fields.base import Field, measured
from streambatch.formats.refs import RAW, Linked, Ref
from streambatch.formats.waves import Wave, encode_wave
from streambatch.manifests.links.base import Link, seeks
from streambatch.manifests.links.saving import load_link, save_link
from streambatch.storage.files import Blob, stamp_of


def _opened(link: Link, *, samples: bool) -> Ref:
    """A field that does not want `samples` gets a cut as the file that converting would make of it."""
    ref = link.open()
    if ref.form.codec == RAW and link.kind == "audio" and not samples:
        return Ref(Blob.of(encode_wave(Wave(ref.contents(), int(ref.form.rate)))))
    return ref


def linked_ref(link: Link, *, samples: bool) -> Ref:
    """The value, for an index to measure."""
    stamp = stamp_of(link.files)
    link = link.reduced()
    ref = _opened(link, samples=samples)
    return ref._replace(link=Linked(save_link(link), stamp, seeks(ref)))


def _measures_alike(now: Ref, indexed: Ref, field: Field) -> bool:
    if field.runs_own_code:  # Its length is checked as it is decoded.
        return True
    length, form, skip = (now.length, now.form, now.skip) if now.form.codec == RAW else measured(field, now.data)
    if not form.rate:  # The shard may have noted one.
        form = replace(form, rate=indexed.form.rate)
    return (length, form, skip) == (indexed.length, indexed.form, indexed.skip)


def reopened(linked: Linked, indexed: Ref, field: Field) -> Ref:
    """The value as it is now. Its files may have changed while the shard did not, which does for as long as it fits."""
    link = load_link(linked.text)
    now = _opened(link, samples=field.inputs.samples)
    is_same = now.data.size == indexed.data.size
    if is_same and stamp_of(link.files) != linked.stamp:
        is_same = _measures_alike(now, indexed, field)
    if not is_same:
        raise ExampleError(
            f"its file {', '.join(link.files)} has changed since it was indexed. Restore it, or run "
            "`streambatch index --force` on the corpus."
        )
    return Ref(now.data, indexed.length, indexed.form, indexed.skip)
