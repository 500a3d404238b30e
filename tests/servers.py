"""Servers on loopback: HTTP, which can misbehave and which the benchmarks use too, S3 and GCS."""

import collections
import contextlib
import functools
import io
import re
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    """`fault(path, number)` may name a fault for the path's n-th request, from 0.

    A number is a status, and a dict is the headers of a 429.
    """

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
        path = server.folder / urllib.parse.urlsplit(self.path).path.lstrip("/")
        if isinstance(fault, dict):
            return self.answer(429, b"", fault)
        if isinstance(fault, int) or not path.exists():
            return self.answer(fault if isinstance(fault, int) else 404)
        if path.is_dir() or fault == "web page":
            links = "".join(f'<a href="{each.name}">x</a>' for each in path.glob("*"))
            return self.answer(200, links.encode(), {"Content-Type": "text/html"})
        size = path.stat().st_size
        if not self.headers["Range"]:
            return self.answer(200, path.read_bytes(), {"ETag": f'"{path.stat().st_mtime_ns}"'})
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


@contextlib.contextmanager
def serving_s3():
    """moto's server, with a bucket named `bucket`. Yields the options that reach it."""
    import pytest

    moto_server, s3fs = pytest.importorskip("moto.server"), pytest.importorskip("s3fs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = moto_server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        options = {"key": "dummy", "secret": "dummy", "endpoint_url": url}
        system = s3fs.S3FileSystem(**options)
        system.mkdir("bucket")
        try:
            yield options
        finally:
            system.invalidate_cache()
            system.rm("bucket", recursive=True)  # Its buckets would outlive the server.
            server.stop()


@contextlib.contextmanager
def serving_gcs():
    """The GCS emulator, with a bucket named `bucket`. The server's `options` reach it.

    `fault(request)` may give a status to answer with. Never give gcsfs a token as a string: it
    would ask Google when that expires.
    """
    import pytest

    emulator = pytest.importorskip("gcp_storage_emulator.server")
    storage = emulator.Storage(use_memory_fs=True)
    emulator.buckets.create_bucket("bucket", storage)

    class GcsHandler(emulator.RequestHandler):
        def do_GET(self):
            self.server.requests[self.path] += 1
            if status := self.server.fault(self) or self.is_of_a_replaced_object() * 404:
                return self.send_error(status)
            with self.server.lock:
                return super().do_GET()

        def do_POST(self):
            with self.server.lock:  # The emulator expects one request at a time.
                if "uploadType=multipart" not in self.path:
                    return super().do_POST()
                # gcsfs puts only a line feed before the last boundary. The emulator would take a
                # return at the end of the file for a part of that, and drop it.
                body = self.rfile.read(int(self.headers["Content-Length"]))
                body = b"\r\n".join(body.rsplit(b"\n", 1))
                self.headers.replace_header("Content-Length", str(len(body)))
                self.rfile, self.close_connection = io.BytesIO(body), True
                if not self.would_replace_against_its_condition(body):
                    return super().do_POST()
            return self.send_error(412)

        def do_DELETE(self):
            with self.server.lock:
                super().do_DELETE()

        def would_replace_against_its_condition(self, body):
            """GCS answers 412 then. The emulator ignores the condition."""
            if "ifGenerationMatch=0" not in self.path:
                return False
            name = re.search(rb'"name": "(.*?)"', body)[1].decode()
            return name in storage.objects.get("bucket", {})

        def is_of_a_replaced_object(self):
            """GCS answers 404 for a generation that is gone. The emulator sends the newest."""
            asked = re.search(r"/o/(.*)\?alt=media&generation=(\d+)", self.path)
            stored = asked and storage.objects["bucket"].get(urllib.parse.unquote(asked[1]))
            return bool(stored) and stored["generation"] != asked[2]

    with serving(None, handler=functools.partial(GcsHandler, storage)) as server:
        server.fault = lambda request: None
        server.options = {"token": "anon", "project": "none", "endpoint_url": server.url}
        yield server
