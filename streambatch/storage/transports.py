"""One request to a server: HTTP through urllib3, every other scheme through fsspec."""

import os
import re
import urllib.parse
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import Any, NamedTuple

from streambatch.errors import MissingExtraError, OptionError, ShardError, need
from streambatch.storage.files import public_name
from streambatch.storage.settings import Storage, digest

CONNECTIONS = 16
SLOWEST = 50_000  # Bytes a second. A slower body counts as stalled.
ETAG = "etag:"  # Starts a version that is no time.

_TIMEOUT_SECONDS = 15
_RETRIES = 7
_REDIRECTS = 8
_PIECE_BYTES = 1 << 20
_UNKNOWN_SIZE = -1
_SHORTEST_SECRET = 4  # Shorter texts occur in any message by chance.
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "hf": "hf"}  # By scheme.

_ANSWERS = (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT, HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE)
_MISSING = (HTTPStatus.NOT_FOUND, HTTPStatus.GONE)
_BUSY = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class Stat(NamedTuple):
    size: int
    version: str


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
        self.timeout = float(self.options.pop("timeout", _TIMEOUT_SECONDS))
        self.retries = int(self.options.pop("retries", _RETRIES))

    def censor(self, text: str, location: str) -> str:
        parts = urllib.parse.urlsplit(location)
        for secret in (parts.query, parts.password, *_strings(self.options)):
            if secret and len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "***")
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
        follow = urllib3.Retry(
            total=None, connect=0, read=0, other=0, redirect=_REDIRECTS, respect_retry_after_header=False
        )
        self._settings = {"maxsize": CONNECTIONS, "timeout": self.timeout, "retries": follow}
        self._pools: dict[str | None, Any] = {}

    def _pool(self, url: urllib.parse.SplitResult) -> Any:
        import urllib.request

        proxy = None
        if not urllib.request.proxy_bypass(url.hostname or ""):
            proxy = urllib.request.getproxies().get(url.scheme)
        if proxy not in self._pools:
            if proxy:
                self._pools[proxy] = self._urllib3.ProxyManager(proxy, **self._settings)
            else:
                self._pools[proxy] = self._urllib3.PoolManager(**self._settings)
        return self._pools[proxy]

    def _request(self, location: str, start: int, stop: int) -> Any:
        url = urllib.parse.urlsplit(location)
        headers = {**self.options.get("headers", {}), "Range": f"bytes={start}-{stop - 1}"}
        if url.username:
            credentials, _, _ = url.netloc.rpartition("@")
            headers |= self._urllib3.make_headers(basic_auth=urllib.parse.unquote(credentials))
        response = self._pool(url).request("GET", location, headers=headers, preload_content=False)
        if response.status in _ANSWERS:
            return response
        response.close()
        if response.status in _MISSING:
            raise FileNotFoundError(public_name(location))
        if response.status in _BUSY or response.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise ConnectionError(f"HTTP {response.status}")
        raise PermissionError(f"HTTP {response.status}")

    @staticmethod
    def _stat(response: Any) -> Stat:
        headers = response.headers
        size_header = "Content-Length" if response.status == HTTPStatus.OK else "Content-Range"
        _, _, size = headers.get(size_header, "").rpartition("/")
        version = ETAG + headers["ETag"] if "ETag" in headers else headers.get("Last-Modified", "")
        return Stat(int(size) if size.isdecimal() else _UNKNOWN_SIZE, version)

    def _check_version(self, response: Any, wanted: Stat) -> None:
        found = self._stat(response)
        if response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE or found.version != wanted.version:
            raise Changed
        if found.size in (wanted.size, _UNKNOWN_SIZE):
            return
        if response.status == HTTPStatus.PARTIAL_CONTENT:
            raise Changed
        # The length of a plain 200 may be that of a short body, which is worth another try.
        raise ConnectionError(f"the body has {found.size} bytes, not {wanted.size}")

    @staticmethod
    def _body_start(response: Any) -> int | None:
        """The place in the file of the first byte sent, if the server tells."""
        if response.status == HTTPStatus.OK:  # It ignores Range.
            return 0
        sent = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
        return int(sent[1]) if sent else None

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
        stat = self._stat(response)
        if stat.size == _UNKNOWN_SIZE:
            raise ShardError(f"The server gives no size for {public_name(location)}. Download the file first.")
        return stat

    def get(self, location: str, start: int, stop: int, wanted: Stat) -> Iterator[bytes]:
        response = self._request(location, start, stop)
        try:
            self._check_version(response, wanted)
            at = self._body_start(response)
            if at is None or at > start:
                raise ConnectionError("the server sent another range than was asked for")
            while at < stop and (piece := response.read1(min(stop - at, _PIECE_BYTES), decode_content=False)):
                yield piece[max(start - at, 0) :]
                at += len(piece)
        finally:
            self._release(response)


class Fsspec(Transport):
    def __init__(self, scheme: str, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        extra = _EXTRAS.get(scheme, "remote")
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
        return Stat(int(info["size"]), f"{ETAG}{tag}" if tag else str(time))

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
        is_whole_file = len(data) == wanted.size  # Some file systems ignore the range.
        yield data[start:stop] if is_whole_file else data[: stop - start]

    def glob(self, pattern: str) -> dict[str, Stat]:
        self.fs.invalidate_cache()
        found = {}
        for path, info in self.fs.glob(pattern, detail=True).items():
            if info["type"] != "file":
                continue
            stat = self._stat(info)
            if not stat.version.startswith(ETAG):  # A listing may spell times differently from `info`.
                stat = self.stat(path)
            found[self.fs.unstrip_protocol(path)] = stat
        return found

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
        body = response["Body"]
        wait = need("fsspec.asyn", "s3").sync
        try:
            if self._stat({**response, "size": wanted.size}) != wanted:
                raise Changed
            data = wait(self.fs.loop, body.read, timeout=self.timeout + (stop - start) / SLOWEST)
            yield data[: stop - start] if "ContentRange" in response else data[start:stop]
        finally:
            self.fs.loop.call_soon_threadsafe(body.close)


_transports: dict[tuple[int, str, str], Transport] = {}


def _connect(scheme: str, options: Mapping[str, Any]) -> Transport:
    if scheme in ("http", "https"):
        return Http(options)
    if scheme in ("s3", "s3a"):
        return S3(scheme, options)
    return Fsspec(scheme, options)


def transport(location: str, storage: Storage) -> Transport:
    """The connection pool for a URL. Each process has its own, since sockets and event loops do not survive a fork."""
    scheme = location.partition("://")[0].lower()
    key = os.getpid(), scheme, digest(storage.options)
    if key not in _transports:
        _transports.setdefault(key, _connect(scheme, storage.options))  # Another thread may have been faster.
    return _transports[key]
