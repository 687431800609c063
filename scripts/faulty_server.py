"""A file server on loopback that can be told to misbehave."""

import contextlib
import re
import threading
import time
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server = self.server
        path = server.folder / urllib.parse.unquote(urllib.parse.urlsplit(self.path).path).rpartition("/")[2]
        time.sleep(server.delay)
        fault = server.fault()
        if fault in (403, 503) or not path.is_file():
            self.send_error(fault if fault in (403, 503) else 404)
            return
        status = path.stat()
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        ranged = asked and fault != "no range"
        start, stop = (int(asked[1]), min(int(asked[2]) + 1, status.st_size)) if ranged else (0, status.st_size)
        self.send_response(206 if ranged else 200)
        self.send_header("Content-Length", str(stop - start))
        self.send_header("ETag", f'"{status.st_mtime_ns}"')
        if ranged:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{status.st_size}")
        self.end_headers()
        if fault in ("short", "stall"):
            stop = (start + stop) // 2
            self.close_connection = True
        server.log.append((path.name, stop - start))
        with path.open("rb") as file:
            if stop > start:
                self.connection.sendfile(file, start, stop - start)
        if fault == "stall":
            time.sleep(1)


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, address):
        pass  # Clients hang up on purpose.


@contextlib.contextmanager
def serving(folder, delay=0.0):
    """Set `fault` to a function that gives each request's: None, 403, 503, "short", "stall" or "no range"."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.folder = Path(folder)
        server.delay = delay
        server.fault = lambda: None
        server.log = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
