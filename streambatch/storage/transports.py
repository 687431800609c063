"""One request to a server: HTTP through urllib3, every other scheme through fsspec."""

import os
import re
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

from streambatch.errors import MissingExtraError, OptionError, ShardError, need
from streambatch.storage.files import public_name
from streambatch.storage.settings import Storage, digest

CONNECTIONS = 16

Stat = tuple[int, str]  # Size and version.


class Changed(Exception):
    """The server holds another version than the one asked for."""


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            if name != "endpoint_url" or "@" in str(inner):
                yield from _strings(inner)
    elif isinstance(value, str):
        yield value


class Transport:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = dict(options)
        self.timeout, self.retries = float(self.options.pop("timeout", 15)), int(self.options.pop("retries", 7))

    def censor(self, text: str, location: str) -> str:
        parts = urllib.parse.urlsplit(location)
        for secret in (parts.query, parts.password, *_strings(self.options)):
            text = text.replace(secret, "***") if secret and len(secret) > 3 else text
        return re.sub(r"\?[^\s'\")]+", "?***", text)

    def stat(self, location: str) -> Stat:
        raise NotImplementedError

    def get(self, location: str, start: int, stop: int, wanted: Stat) -> Iterator[bytes]:
        """Bytes [start, stop) of the `wanted` version, in pieces. They may end early."""
        raise NotImplementedError

    def glob(self, pattern: str) -> dict[str, Stat]:
        raise OptionError(f"{public_name(pattern)}: HTTP cannot list files. Name them, as in shard-{{000..127}}.tar.")

    def put(self, path: str, location: str) -> None:
        raise OptionError(f"{public_name(location)}: HTTP cannot be written to. Use a folder or an object store.")

    def remove(self, location: str) -> None:
        raise NotImplementedError


class Http(Transport):
    """fsspec hides a response's status and headers, which tell a retry from a loss and one version from another."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self._urllib3 = urllib3 = need("urllib3", "remote")
        follow = urllib3.Retry(total=None, connect=0, read=0, other=0, redirect=8, respect_retry_after_header=False)
        self._settings = {"maxsize": CONNECTIONS, "timeout": self.timeout, "retries": follow}
        self._pools: dict[str | None, Any] = {}

    def _request(self, location: str, start: int, stop: int) -> Any:
        import urllib.request

        parts = urllib.parse.urlsplit(location)
        proxy = (
            None if urllib.request.proxy_bypass(parts.hostname or "") else urllib.request.getproxies().get(parts.scheme)
        )
        if proxy not in self._pools:
            manager = self._urllib3.ProxyManager if proxy else self._urllib3.PoolManager
            self._pools[proxy] = manager(*filter(None, [proxy]), **self._settings)
        headers = {**self.options.get("headers", {}), "Range": f"bytes={start}-{stop - 1}"}
        if parts.username:
            headers |= self._urllib3.make_headers(basic_auth=urllib.parse.unquote(parts.netloc.rpartition("@")[0]))
        response = self._pools[proxy].request("GET", location, headers=headers, preload_content=False)
        if response.status in (200, 206, 416):
            return response
        response.close()
        if response.status in (404, 410):
            raise FileNotFoundError(public_name(location))
        again = response.status >= 500 or response.status in (408, 429)
        raise (ConnectionError if again else PermissionError)(f"HTTP {response.status}")

    @staticmethod
    def _stat(response: Any) -> Stat:
        headers = response.headers
        size = headers.get("Content-Length" if response.status == 200 else "Content-Range", "").rpartition("/")[2]
        version = f"etag:{headers['ETag']}" if "ETag" in headers else headers.get("Last-Modified", "")
        return int(size) if size.isdecimal() else -1, version

    @staticmethod
    def _release(response: Any) -> None:
        if response.length_remaining != 0:
            response.close()  # An unread body would spoil the connection for the next request.
        response.release_conn()

    def stat(self, location: str) -> Stat:
        response = self._request(location, 0, 1)  # A GET, since a signed URL is good for one method only.
        try:
            response.read(1)
        finally:
            self._release(response)
        size, version = self._stat(response)
        if size < 0:
            raise ShardError(f"The server gives no size for {public_name(location)}. Download the file first.")
        return size, version

    def get(self, location: str, start: int, stop: int, wanted: Stat) -> Iterator[bytes]:
        response = self._request(location, start, stop)
        try:
            size, version = self._stat(response)
            # The length of a plain 200 may be that of a short body, which is worth another try.
            if (
                response.status == 416
                or version != wanted[1]
                or (response.status == 206 and size not in (wanted[0], -1))
            ):
                raise Changed
            if response.status == 200 and size not in (wanted[0], -1):
                raise ConnectionError(f"the body has {size} bytes, not {wanted[0]}")
            sent = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
            at = int(sent[1]) if sent and response.status == 206 else 0  # A server that ignores Range starts at 0.
            if at > start or (response.status == 206 and not sent):
                raise ConnectionError("the server sent another range than was asked for")
            while at < stop and (piece := response.read1(min(stop - at, 1 << 20), decode_content=False)):
                yield piece[max(start - at, 0) :]
                at += len(piece)
        finally:
            self._release(response)


class Fsspec(Transport):
    def __init__(self, scheme: str, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self._scheme = scheme
        extra = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "hf": "hf"}.get(scheme, "remote")
        try:
            self.fs = need("fsspec", "remote").filesystem(scheme, skip_instance_cache=True, **self._arguments())
        except ImportError as error:
            raise MissingExtraError(
                f"{scheme}:// needs a package ({error}). Install streambatch's '{extra}' extra."
            ) from error
        except (ValueError, TypeError) as error:
            raise OptionError(
                f"Cannot use {scheme}://: {self.censor(str(error), '')}. Check storage_options."
            ) from None

    def _arguments(self) -> dict[str, Any]:
        return self.options

    @staticmethod
    def _stat(info: Mapping[str, Any]) -> Stat:
        tag = next((info[name] for name in ("ETag", "etag", "blob_id") if info.get(name)), None)
        time = next((info[name] for name in ("mtime", "updated", "last_modified", "created") if info.get(name)), "")
        return int(info["size"]), f"etag:{tag}" if tag else str(time)

    def stat(self, location: str) -> Stat:
        self.fs.invalidate_cache()
        info = self.fs.info(location)
        if info["type"] != "file":
            raise FileNotFoundError(public_name(location))
        return self._stat(info)

    def get(self, location: str, start: int, stop: int, wanted: Stat) -> Iterator[bytes]:
        data = self.fs.cat_file(location, start, stop)
        if self.stat(location) != wanted:
            raise Changed
        yield data[start:stop] if len(data) == wanted[0] else data[: stop - start]

    def glob(self, pattern: str) -> dict[str, Stat]:
        self.fs.invalidate_cache()
        found = self.fs.glob(pattern, detail=True)  # A listing may spell times differently from `info`.
        return {
            self.fs.unstrip_protocol(path): stat
            if (stat := self._stat(info))[1].startswith("etag:")
            else self.stat(path)
            for path, info in found.items()
            if info["type"] == "file"
        }

    def put(self, path: str, location: str) -> None:
        self.fs.put_file(path, location)

    def remove(self, location: str) -> None:
        self.fs.rm_file(location)


class S3(Fsspec):
    """S3 names the version in each response, which saves the second request that other stores need."""

    def _arguments(self) -> dict[str, Any]:
        config = {
            "connect_timeout": self.timeout,
            "read_timeout": self.timeout,
            "max_pool_connections": CONNECTIONS,
            "retries": {"total_max_attempts": 1},
        }
        return {**self.options, "config_kwargs": config | self.options.get("config_kwargs", {})}

    def __init__(self, scheme: str, options: Mapping[str, Any]) -> None:
        super().__init__(scheme, options)
        self.fs.retries = 1  # Retries are counted in one place.

    def get(self, location: str, start: int, stop: int, wanted: Stat) -> Iterator[bytes]:
        bucket, key, _ = self.fs.split_path(location)
        response = self.fs.call_s3(
            "get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}", **self.fs.req_kw
        )
        body, wait = response["Body"], need("fsspec.asyn", "s3").sync
        try:
            if self._stat({**response, "size": wanted[0]}) != wanted:
                raise Changed
            data = wait(self.fs.loop, body.read, timeout=self.timeout + (stop - start) / 50_000)
            yield data[: stop - start] if "ContentRange" in response else data[start:stop]
        finally:
            self.fs.loop.call_soon_threadsafe(body.close)


_transports: dict[tuple[int, str, str], Transport] = {}


def transport(location: str, storage: Storage) -> Transport:
    """The connection pool for a URL. Each process has its own, since sockets and event loops do not survive a fork."""
    scheme = location.partition("://")[0].lower()
    key = os.getpid(), scheme, digest(storage.options)
    if key not in _transports:
        kind = S3 if scheme in ("s3", "s3a") else Fsspec
        link = Http(storage.options) if scheme in ("http", "https") else kind(scheme, storage.options)
        _transports.setdefault(key, link)
    return _transports[key]
