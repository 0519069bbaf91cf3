"""A loopback file server with ranges, which can be told to misbehave."""

import random
import re
import socket
import struct
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

FAULTS = ("reset", "cut", "stall", 503, 429)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def setup(self):
        super().setup()
        self.server.owner.connections.append(self.connection)

    def _answer(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": length or len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        owner, name = self.server.owner, unquote(urlsplit(self.path).path).lstrip("/")
        fault, path = owner.next_fault(name), owner.root / name
        if answer := owner.intercept(self):
            status, headers, body = answer
            return self._answer(status, body, **headers)
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if fault in ("reset", "stall"):
            time.sleep(2 * (fault == "stall"))
            self.close_connection = True
            return None
        if isinstance(fault, int) or not path.is_file():
            return self._answer(fault if isinstance(fault, int) else 404)
        data, status, headers = path.read_bytes(), 200, {"ETag": path.stat().st_mtime_ns}
        if owner.ranges and (match := re.match(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            start, total = int(match[1]), len(data)
            if start >= total:
                return self._answer(416, Content_Range=f"bytes */{total}")
            data, status = data[start : int(match[2] or total) + 1], 206
            headers["Content_Range"] = f"bytes {start}-{start + len(data) - 1}/{total}"
        length = len(data)
        if fault == "cut":
            data, self.close_connection = data[: length // 2], True
        if fault == "flip":
            data = bytes([data[0] ^ 1]) + data[1:]
        owner.sent.append((name, len(data)))
        return self._answer(status, data, length, **headers)


class _Quiet(ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, request, client_address):
        """Clients hang up on purpose here."""


class Server:
    def __init__(self, root, ranges=True):
        self.root, self.ranges, self.port = Path(root), ranges, 0
        self.requests, self.sent, self.connections = [], [], []
        self.fault = lambda name: None
        self.intercept = lambda request: None  # May give the status, headers and body to answer.
        self.start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def next_fault(self, name):
        self.requests.append(name)
        return self.fault(name)

    def misbehave(self, share, faults=FAULTS):
        rng = random.Random(0)
        self.fault = lambda name: rng.choice(faults) if rng.random() < share else None

    def bytes_sent(self, suffix=".tar"):
        return sum(size for name, size in self.sent if name.endswith(suffix))

    def start(self):
        self._server = _Quiet(("127.0.0.1", self.port), _Handler)
        self._server.owner, self.port = self, self._server.server_address[1]
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        # Forked workers hold copies of these sockets, so closing alone would leave them open.
        for connection in (self._server.socket, *self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._server.socket.close()
