"""An HTTP server on loopback that can misbehave. The benchmarks use it too."""

import collections
import contextlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    """`fault(path, number)` may name a fault for the path's n-th request, from 0."""

    request_queue_size = 256

    def __init__(self, folder, latency, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.folder, self.latency = folder, latency
        self.fault = lambda path, number: None
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.sent = collections.Counter(), 0
        self.active = self.most_active = 0
        self.lock = threading.Lock()

    def handle_error(self, request, client_address):
        """Clients hang up on answers that they refuse."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        with server.lock:
            fault = server.fault(self.path, server.requests[self.path])
            server.requests[self.path] += 1
            server.active += 1
            server.most_active = max(server.most_active, server.active)
        threading.Event().wait(server.latency)  # Not `time.sleep`, which some tests shorten.
        with server.lock:
            server.active -= 1
        path = server.folder / self.path.lstrip("/")
        if isinstance(fault, int) or not path.exists():
            return self.answer(fault if isinstance(fault, int) else 404)
        if path.is_dir() or fault == "web page":
            links = "".join(f'<a href="{each.name}">x</a>' for each in path.glob("*"))
            return self.answer(200, links.encode(), {"Content-Type": "text/html"})
        size = path.stat().st_size
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        if start >= size:
            return self.answer(416)
        headers = {} if fault == "no version" else {"ETag": str(path.stat().st_mtime_ns)}
        if fault == "ignore range":
            return self.answer(200, path.read_bytes(), headers)
        start += fault == "wrong range"
        with path.open("rb") as file:
            file.seek(start)
            body = file.read(last + 1 - start + (fault == "wrong range"))
        body = body[: len(body) // 2] if fault == "short" else body
        headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{size}"
        return self.answer(206, body, headers, hang_up=fault == "hang up")

    def answer(self, status, body=b"", headers=None, hang_up=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        with self.server.lock:
            self.server.sent += len(body)
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if hang_up else body)
        self.close_connection = hang_up

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder, latency=0.0, handler=Handler):
    with Server(folder, latency, handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
