"""The members of tar and zip files, as links."""

import zipfile

from streambatch.formats.tar.headers import members
from streambatch.manifests.links.base import link_kind
from streambatch.manifests.links.stored import Stored
from streambatch.manifests.links.zipped import Zipped
from streambatch.storage.files import File


def tar_members(file: File) -> dict[str, Stored]:
    return {
        member.name: Stored(file.location, member.offset, member.size, link_kind(member.name))
        for member in members(file.blob().read, file.name)
        if member.link is None
    }


def zip_members(file: File) -> dict[str, Zipped]:
    with zipfile.ZipFile(file.location) as archive:
        return {
            member.filename: Zipped.of(file.location, member, link_kind(member.filename))
            for member in archive.infolist()
            if not member.is_dir()
        }
